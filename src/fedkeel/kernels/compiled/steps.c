/* The kernel with vectors of 8 numbers: for AVX2, and for processors other than x86. */

#include "steps.h"

/* Whether this processor has the instructions that the TUNED functions were compiled for. */
int is_supported(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return 1;
#endif
}

int train_8(const Job *job) { return train_block(job); }
