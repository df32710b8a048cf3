/* Routes four tokens and runs them through one MoE layer of a checkpoint, as a runtime would.
 *
 * It uses the CPU, so that it runs anywhere. For a GPU, name "cuda" as the device, take the arrays
 * from cudaMalloc, give `x` and `out` as BF16 or FP16, and set each call's `stream`. */

#include <anyfp4/anyfp4.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 4, TOP_K = 2 };

static void check(anyfp4_status status) {
  if (status == ANYFP4_OK) return;
  fprintf(stderr, "embed: %s\n", anyfp4_last_error());
  _Exit(2);
}

static float* waves(int64_t count) {
  float* values = malloc(count * sizeof(float));
  for (int64_t i = 0; values != NULL && i < count; ++i) values[i] = sinf((float)i);
  return values;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fputs("usage: embed CHECKPOINT_FOLDER MOE_LAYER_NAME\n", stderr);
    return 2;
  }

  /* At load time. The layer keeps its own packed copy, so the checkpoint may be closed. */
  anyfp4_checkpoint* checkpoint = NULL;
  anyfp4_layer* layer = NULL;
  const anyfp4_layer_options options = {.size = sizeof(options), .device = "cpu"};
  check(anyfp4_checkpoint_open(argv[1], &checkpoint));
  check(anyfp4_checkpoint_moe(checkpoint, argv[2], &options, &layer));
  anyfp4_checkpoint_close(checkpoint);

  /* One workspace, sized for the largest batch and layer, serves every call on a stream. */
  anyfp4_layer_info info = {.size = sizeof(info)};
  size_t workspace_bytes = 0;
  check(anyfp4_layer_get_info(layer, &info));
  check(anyfp4_layer_workspace_bytes(layer, TOKENS, TOP_K, &workspace_bytes));
  void* workspace = malloc(workspace_bytes);

  /* A runtime has these from its attention and its router. A null is refused by the calls below. */
  float* x = waves(TOKENS * info.inputs);
  float* logits = waves(TOKENS * info.experts);
  float* out = malloc(TOKENS * info.outputs * sizeof(float));

  /* At each step. Neither call allocates or waits, so on a GPU both can be captured in a graph. */
  int32_t ids[TOKENS * TOP_K];
  float weights[TOKENS * TOP_K];
  const anyfp4_route_call routing = {.size = sizeof(routing),
                                     .device = info.device,
                                     .tokens = TOKENS,
                                     .experts = (int32_t)info.experts,
                                     .top_k = TOP_K,
                                     .logits = logits,
                                     .logits_dtype = ANYFP4_FP32,
                                     .expert_ids = ids,
                                     .expert_weights = weights};
  const anyfp4_call call = {.size = sizeof(call),
                            .tokens = TOKENS,
                            .dtype = ANYFP4_FP32,
                            .x = x,
                            .out = out,
                            .workspace = workspace,
                            .workspace_bytes = workspace_bytes,
                            .top_k = TOP_K,
                            .expert_ids = ids,
                            .ids_dtype = ANYFP4_INT32,
                            .expert_weights = weights,
                            .weights_dtype = ANYFP4_FP32};
  check(anyfp4_route(&routing));
  check(anyfp4_layer_run(layer, &call));
  for (int token = 0; token < TOKENS; ++token) printf("%.9g\n", out[token * info.outputs]);

  free(out);
  free(logits);
  free(x);
  free(workspace);
  anyfp4_layer_destroy(layer);
  return 0;
}
