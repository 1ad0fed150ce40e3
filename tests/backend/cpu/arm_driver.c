// Runs the kernels for arm_emulator.py, on one model in memory that the two share.
//
// Arguments: the memory's file descriptor, address and size, then the address of the sizes, and the number of threads.
// With none, it prints the instruction sets. Each line of input is a step, and gets a line: what is wrong, or nothing.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "model.h"

static size_t next_number(char **text) { return strtoull(*text, text, 10); }
static size_t number(char *text) { return next_number(&text); }
static void *next_address(char **text) { return (void *)next_number(text); }

static const char *run_line(struct model *model, char *line) {
    const struct program *program = next_address(&line);
    struct step step;
    step.spans = next_address(&line);
    step.span_count = next_number(&line);
    step.tokens = next_address(&line);
    step.token_count = next_number(&line);
    step.blocks = next_address(&line);
    step.block_count = next_number(&line);
    step.embeddings = next_address(&line);
    step.embedding_count = next_number(&line);
    step.logits = next_address(&line);
    return model_run(model, program, &step);
}

int main(int count, char **arguments) {
    const struct instruction_set *const *sets = usable_instruction_sets();
    if (count == 1) {
        for (; *sets; sets++)
            printf("%s %d %d %d\n", (*sets)->name, (*sets)->side, (*sets)->tile_rows, (*sets)->multiplies_bytes);
        return 0;
    }
    void *address = (void *)number(arguments[2]);
    if (mmap(address, number(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, number(arguments[1]), 0) != address) {
        fputs("The shared memory's address is taken.\n", stderr);
        return 1;
    }
    struct model *model = model_create(*sets, (void *)number(arguments[4]), number(arguments[5]));
    for (char line[512]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        const char *problem = run_line(model, line);
        puts(problem ? problem : "");
    }
    model_free(model);
}
