/* One visit, from files to files. An app does the same, with its own rows and its own way to the server.
 *
 *     example PLAN REQUEST INPUTS TARGETS REPLY [STATE]
 *
 * INPUTS has floats or bytes. STATE is read if it exists, and is then replaced. */

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "fedkeel.h"

static void fail(const char *what) {
    perror(what);
    exit(1);
}

static void check(fedkeel_status status) {
    if (status == FEDKEEL_OK) return;
    fprintf(stderr, "%s\n", fedkeel_explain(status));
    exit(2);
}

static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) fail(path);
    *size = ftell(file);
    rewind(file);
    void *content = malloc(*size + 1);
    if (!content || fread(content, 1, *size, file) != *size || fclose(file)) fail(path);
    return content;
}

static void write_file(const char *path, const void *content, size_t size) {
    FILE *file = fopen(path, "wb");
    if (!file || (size && fwrite(content, 1, size, file) != size) || fclose(file)) fail(path);
}

int main(int count, char **arguments) {
    if (count != 6 && count != 7) {
        fputs("Usage: example PLAN REQUEST INPUTS TARGETS REPLY [STATE]\n", stderr);
        return 1;
    }
    const char *state_path = arguments[6];
    uint8_t entropy[FEDKEEL_ENTROPY_BYTES];
    if (getentropy(entropy, sizeof entropy)) fail("getentropy");

    fedkeel_input input = {.entropy = entropy, .entropy_size = sizeof entropy};
    input.plan = read_file(arguments[1], &input.plan_size);
    input.request = read_file(arguments[2], &input.request_size);
    input.inputs = read_file(arguments[3], &input.inputs_size);
    input.targets = read_file(arguments[4], &input.targets_size);
    if (state_path && !access(state_path, F_OK)) input.state = read_file(state_path, &input.state_size);

    fedkeel_model model;
    check(fedkeel_describe(input.plan, input.plan_size, &model));
    input.rows = input.targets_size / (model.loss == FEDKEEL_CROSS_ENTROPY ? sizeof(int32_t) : model.outputs * sizeof(float));
    input.inputs_are_bytes = input.inputs_size == (uint64_t)input.rows * model.inputs;

    size_t size;
    check(fedkeel_memory(input.plan, input.plan_size, input.request, input.request_size, &size));
    void *block = aligned_alloc(FEDKEEL_ALIGNMENT, size);
    fedkeel_output output;
    check(fedkeel_visit(&input, block, size, &output));

    write_file(arguments[5], output.reply, output.reply_size);
    if (state_path) write_file(state_path, output.state, output.state_size);
    printf("Trained on %u rows in a block of %zu bytes, with a mean loss of %.4g. The reply has %zu bytes.\n", input.rows,
           size, output.loss, output.reply_size);
    const void *owned[] = {input.plan, input.request, input.inputs, input.targets, input.state, block};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free((void *)owned[i]);
    return 0;
}
