/* Takes the folder of the checkpoint "nvfp4". It prints a line for each thing that it finds. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "anyfp4/anyfp4.h"

enum { kTokens = 3, kWidth = 64, kExperts = 4, kTopK = 2, kMostOutputs = 128 };

static uint8_t codes[kExperts * kWidth * kWidth / 2] __attribute__((aligned(16)));
static uint8_t scales[kExperts * 128 * kWidth / 16] __attribute__((aligned(16)));
static float values[kExperts * kWidth];
static int32_t ids[kTokens * kTopK];
static float weights[kTokens * kTopK];

static void check(anyfp4_status status) {
  if (status == ANYFP4_OK) return;
  printf("failed: %s\n", anyfp4_last_error());
  abort();
}

static void print(const char* name, const float* numbers, int64_t count) {
  printf("%s:", name);
  for (int64_t i = 0; i < count; i += 1 + count / 16) printf(" %.7g", numbers[i]);
  printf("\n");
}

static void find(const char* name, const char* json, const char* part) {
  printf("%s: %s\n", name, strstr(json, part) != NULL ? part : "nothing");
}

static void run(const char* name, anyfp4_layer* layer, const anyfp4_in_place_weight* in_place) {
  struct {
    anyfp4_layer_info info;
    size_t after;
  } guarded = {{.size = sizeof(anyfp4_layer_info)}, 7};
  check(anyfp4_layer_get_info(layer, &guarded.info));
  const anyfp4_layer_info* info = &guarded.info;
  printf("%s is: %s %s %dx%dx%d %s\n", name, info->device, info->precision, (int)info->experts,
         (int)info->outputs, (int)info->inputs, guarded.after == 7 ? "intact" : "overrun");

  float out[kTokens * kMostOutputs];
  anyfp4_call call = {.size = sizeof(call),
                      .tokens = kTokens,
                      .x = values,
                      .out = out,
                      .kernel = "cpu_simd",
                      .dtype = ANYFP4_FP32,
                      .top_k = kTopK,
                      .expert_ids = ids,
                      .expert_weights = weights,
                      .ids_dtype = ANYFP4_INT32,
                      .weights_dtype = ANYFP4_FP32,
                      .weight = in_place};
  check(anyfp4_layer_workspace_bytes(layer, kTokens, kTopK, &call.workspace_bytes));
  call.workspace = malloc(call.workspace_bytes);
  check(anyfp4_layer_run(layer, &call));
  print(name, out, kTokens * info->outputs);
  const char* json = NULL;
  check(anyfp4_layer_plan(layer, &call, &json));
  find("its plan", json, "\"kernel\":\"cpu_simd\"");
  free(call.workspace);
  anyfp4_layer_destroy(layer);
}

int main(int count, char** arguments) {
  if (count != 2 || anyfp4_version()[0] == 0) return 2;
  for (size_t i = 0; i < sizeof(codes); ++i) codes[i] = (uint8_t)(i * i % 251);
  for (size_t i = 0; i < sizeof(scales); ++i) scales[i] = (uint8_t)(0x18 + i * 7 % 17);
  for (int i = 0; i < kExperts * kWidth; ++i) values[i] = (float)(i * 37 % 29 - 14) / 8;

  const anyfp4_route_call route = {.size = sizeof(route),
                                   .device = "cpu",
                                   .scoring = "sigmoid",
                                   .tokens = kTokens,
                                   .experts = kExperts,
                                   .top_k = kTopK,
                                   .logits = values,
                                   .logits_dtype = ANYFP4_FP32,
                                   .scale = 2,
                                   .expert_ids = ids,
                                   .expert_weights = weights};
  check(anyfp4_route(&route));
  print("routing", weights, (int64_t)kTokens * kTopK);

  const float global_scales[kExperts] = {0.5F, 1, 1.5F, 2};
  const anyfp4_layer_options options = {.size = sizeof(options), .device = "cpu"};
  anyfp4_weight weight = {.size = sizeof(weight),
                          .format = "nvfp4",
                          .rows = kWidth,
                          .columns = kWidth,
                          .codes = codes,
                          .scales = scales,
                          .global_scale = global_scales,
                          .bias = values};
  const anyfp4_weight* parts[] = {&weight, &weight};
  anyfp4_layer* layer = NULL;
  check(anyfp4_linear_create(parts, 2, &options, &layer));
  run("linear", layer, NULL);

  weight.experts = kExperts;
  const anyfp4_moe_options moe = {.size = sizeof(moe), .activation = "gpt_oss", .limit = 3};
  check(anyfp4_moe_create(&weight, &weight, &weight, &moe, &options, &layer));
  run("moe", layer, NULL);

  const anyfp4_in_place_shape shape = {.size = sizeof(shape), .inputs = kWidth, .outputs = kWidth};
  const anyfp4_in_place_weight in_place = {sizeof(in_place), codes, scales, global_scales};
  check(anyfp4_in_place_create(&shape, NULL, &options, &layer));
  run("in place", layer, &in_place);

  anyfp4_checkpoint* checkpoint = NULL;
  const char* json = NULL;
  const char* names[] = {"model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"};
  check(anyfp4_checkpoint_open(arguments[1], &checkpoint));
  check(anyfp4_checkpoint_describe(checkpoint, &json));
  find("the checkpoint", json, "\"dialect\":\"modelopt\"");
  check(anyfp4_checkpoint_linear(checkpoint, names, 2, &options, &layer));
  run("stored linear", layer, NULL);
  check(anyfp4_checkpoint_moe(checkpoint, "model.layers.1.mlp.experts", &options, &layer));
  anyfp4_checkpoint_close(checkpoint);
  run("stored moe", layer, NULL);

  const anyfp4_plan_options plan = {.size = sizeof(plan), .gpu = "sm_120", .tokens = 1};
  check(anyfp4_plan_model(arguments[1], &plan, &json));
  find("the model's plan", json, "\"capability\":120");

  weight.format = "int4";
  const anyfp4_status status = anyfp4_linear_create(parts, 1, &options, &layer);
  printf("a bad format: %s\n", status == ANYFP4_INVALID_ARGUMENT && !layer ? "refused" : "taken");
  find("its message", anyfp4_last_error(), "int4");
  return 0;
}
