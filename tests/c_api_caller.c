/* Shows that the header is C: 16 weights of 1, times a global scale of 0.25, on 16 ones. */

#include "anyfp4/anyfp4.h"

anyfp4_status call_from_c(float* result) {
  const uint8_t codes[8] = {0x22, 0x22, 0x22, 0x22, 0x22, 0x22, 0x22, 0x22};
  const uint8_t scale = 0x38;
  const float global_scale = 0.25F;
  const anyfp4_weight weight = {.size = sizeof(weight),
                                .format = "nvfp4",
                                .rows = 1,
                                .columns = 16,
                                .codes = codes,
                                .scales = &scale,
                                .global_scale = &global_scale};
  const anyfp4_weight* weights[] = {&weight};
  const anyfp4_layer_options options = {.size = sizeof(options), .device = "cpu"};
  anyfp4_layer* layer = NULL;
  anyfp4_status status = anyfp4_linear_create(weights, 1, &options, &layer);
  if (status != ANYFP4_OK) return status;

  const float x[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  _Alignas(16) uint8_t workspace[256];
  anyfp4_call call = {.size = sizeof(call),
                      .tokens = 1,
                      .dtype = ANYFP4_FP32,
                      .x = x,
                      .workspace = workspace,
                      .workspace_bytes = sizeof(workspace)};
  call.out = result;
  status = anyfp4_layer_run(layer, &call);
  anyfp4_layer_destroy(layer);
  return status;
}
