/* The same kernel with vectors of 16 numbers. Define INSTRUCTIONS to test it on a processor without AVX-512. */

#if defined(__x86_64__)

#define LANES 16
#ifndef INSTRUCTIONS
#define INSTRUCTIONS "avx512f,avx512vl,avx512bw,avx512dq,avx2,fma"
#endif

#include "steps.h"

int train_16(const Job *job) { return train_block(job); }

#endif
