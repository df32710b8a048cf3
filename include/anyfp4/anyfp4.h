/* anyfp4: FP4 linear and mixture-of-experts layers on NVIDIA GPUs and CPUs.
 *
 * Conventions:
 *  - A function that can fail returns a status; anyfp4_last_error() then names the cause.
 *  - A struct starts with its own size. Zero it and set `size` to its sizeof: zero is every other
 *    field's default. Later releases only append fields.
 *  - A string that the library returns through a `const char**` is valid until the same thread's
 *    next call into the library.
 *  - A call that fails leaves its handle null, leaks nothing and leaves the device usable.
 *  - Any function may be called from any thread, at the same time as any other. Layers and
 *    checkpoints never change once made, so threads may share them. Calls that overlap need their
 *    own outputs and workspaces, and nothing may be destroyed while a call uses it.
 */
#ifndef ANYFP4_ANYFP4_H_
#define ANYFP4_ANYFP4_H_

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define ANYFP4_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum anyfp4_status {
  ANYFP4_OK = 0,
  ANYFP4_INVALID_ARGUMENT = 1,
  ANYFP4_BAD_CHECKPOINT = 2,
  ANYFP4_OUT_OF_MEMORY = 3,
  ANYFP4_DEVICE_ERROR = 4,
  ANYFP4_INTERNAL_ERROR = 5
} anyfp4_status;

typedef enum anyfp4_dtype {
  ANYFP4_BF16 = 0,
  ANYFP4_FP16 = 1,
  ANYFP4_FP32 = 2,
  ANYFP4_INT32 = 3,
  ANYFP4_INT64 = 4
} anyfp4_dtype;

typedef struct anyfp4_layer anyfp4_layer;
typedef struct anyfp4_checkpoint anyfp4_checkpoint;

ANYFP4_API const char* anyfp4_version(void);

/* The message of this thread's latest failed call. */
ANYFP4_API const char* anyfp4_last_error(void);

/* ---- Making layers ----
 *
 * The first layer that could use a GPU's native FP4 kernels waits while a child process checks
 * them, unless that has been done on this machine before or ANYFP4_AUTO_TUNE is 0. */

/* A view of FP4 weights as checkpoints store them: W = code x block scale x global scale.
 * It is read while a layer is made and not afterwards. `codes` and `scales` may be in the memory of
 * the layer's GPU. Everything else is contiguous, and in host memory. */
typedef struct anyfp4_weight {
  size_t size;
  const char* format;           /* "nvfp4" or "mxfp4" */
  int64_t experts;              /* E; 0 means 1 */
  int64_t rows;                 /* N, the outputs */
  int64_t columns;              /* K, the inputs: whole blocks */
  int32_t block;                /* 16 or 32; 0 means 16 for NVFP4 and 32 for MXFP4 */
  int32_t high_nibble_first;    /* nonzero if a byte's high nibble is the even column */
  const void* codes;            /* [E, N, K / 2] bytes */
  const void* scales;           /* [E, N, K / block] bytes, E4M3 (NVFP4) or E8M0 (MXFP4) */
  const float* global_scale;    /* [E], or NULL for 1 */
  const float* input_scale;     /* [E] or NULL: the static multiplier for FP4 activations */
  const float* input_scale_fp8; /* [E] or NULL: the static multiplier for FP8 activations */
  const float* pre_quant_scale; /* [E, K] or NULL: multiplies the input */
  const float* bias;            /* [E, N] or NULL */
  /* The bytes from one row to the next, and from one expert to the next; 0 means contiguous. */
  int64_t codes_row_stride;
  int64_t codes_expert_stride;
  int64_t scales_row_stride;
  int64_t scales_expert_stride;
  /* 1 for matrices that are stored column by column. The row strides are then the columns'. A view
   * from a checkpoint may have 2: its rows are that many bytes apart, and it can't be packed. */
  int64_t transposed;
} anyfp4_weight;

/* Gives a layer one of its arrays of packed weights: rows x row_bytes on `device` ("cpu" or
 * "cuda:N"), at a multiple of 64 bytes and with no work pending on it. NULL means out of memory.
 * The memory stays the caller's, who frees it once the layer is destroyed or has failed to be made.
 */
typedef void* (*anyfp4_allocator)(void* context, const char* device, int64_t rows,
                                  size_t row_bytes);

typedef struct anyfp4_layer_options {
  size_t size;
  const char* device;        /* "cpu", "cuda" or "cuda:N"; NULL: the current GPU, or else the CPU */
  const char* precision;     /* "a16", "a8" or "a4"; NULL: what the checkpoint declares, or "a16" */
  const char* layout;        /* forces a packed layout, for tests; NULL: the device's own */
  size_t workspace_limit;    /* in bytes: a call that would need more runs in pieces. 0: no limit */
  anyfp4_allocator allocate; /* NULL: the layer has memory of its own */
  void* allocate_context;
  /* Nonzero: a token's bits don't depend on the rest of its batch. On a GPU that leaves only some
   * of the 16-bit kernels. */
  int64_t batch_invariant;
  /* Nonzero: an MoE may add its experts' outputs straight into a BF16 output. That saves a pass and
   * its bytes, but each addition rounds, and their order varies from call to call. */
  int64_t atomic_sum;
} anyfp4_layer_options;

typedef struct anyfp4_moe_options {
  size_t size;
  /* "swiglu" (the default), "swiglu_clamped", "swiglu_step", "gpt_oss", "geglu", "situ", or
   * ungated "relu2" */
  const char* activation;
  float alpha; /* the activation's constants; 0 keeps the published model's value */
  float limit;
  float beta;
  float linear_beta;
  float routed_scale;       /* multiplies the routed experts' sum; 0 means 1 */
  int32_t weights_on_input; /* nonzero: router weights multiply the experts' input (Llama-4) */
  /* For anyfp4_moe_create(): a shared expert, whose output is added for every token, without
   * routed_scale. It has the routed experts' format and activation, and any width. */
  const anyfp4_weight* shared_gate;
  const anyfp4_weight* shared_up;
  const anyfp4_weight* shared_down;
} anyfp4_moe_options;

/* Packs `count` weights, fused along N, on the target device, and waits until that is done.
 * Weights in GPU memory must be complete before the call. `options` may be NULL. */
ANYFP4_API anyfp4_status anyfp4_linear_create(const anyfp4_weight* const* weights, size_t count,
                                              const anyfp4_layer_options* options,
                                              anyfp4_layer** layer);

/* Likewise for the first half of an MLP: activation(gate x, up x). `gate` is NULL for an ungated
 * one. `activation` may set only the activation and its constants, and NULL means "swiglu". */
ANYFP4_API anyfp4_status anyfp4_activated_create(const anyfp4_weight* gate, const anyfp4_weight* up,
                                                 const anyfp4_moe_options* activation,
                                                 const anyfp4_layer_options* options,
                                                 anyfp4_layer** layer);

/* Likewise for experts. `gate` is NULL for an ungated activation. */
ANYFP4_API anyfp4_status anyfp4_moe_create(const anyfp4_weight* gate, const anyfp4_weight* up,
                                           const anyfp4_weight* down,
                                           const anyfp4_moe_options* moe_options,
                                           const anyfp4_layer_options* options,
                                           anyfp4_layer** layer);

/* A layer that holds no weights: each call gives it NVFP4 weights to read in place. This is for
 * engines that own theirs and have no room for a second copy. Packed layers are faster. */
typedef struct anyfp4_in_place_shape {
  size_t size;
  int64_t inputs;  /* a multiple of 64 */
  int64_t outputs; /* of a linear layer: a multiple of 16. Of an expert's up projection: of 64 */
  int64_t experts; /* 0 for a linear layer */
  /* With a gate, each 128 rows are 64 up rows and then the same 64 gate rows. If this is nonzero,
   * all of an expert's up rows come first instead, and then all its gate rows. */
  int64_t in_halves;
} anyfp4_in_place_shape;

/* `moe_options` and `options` may be NULL. */
ANYFP4_API anyfp4_status anyfp4_in_place_create(const anyfp4_in_place_shape* shape,
                                                const anyfp4_moe_options* moe_options,
                                                const anyfp4_layer_options* options,
                                                anyfp4_layer** layer);

/* All three arrays are on the layer's device, and the first two start at multiples of 16 bytes.
 * Their values are not checked: a scale that is NaN or negative gives a meaningless result. */
typedef struct anyfp4_in_place_weight {
  size_t size;
  const void* codes; /* [E, N, K / 2] bytes, low nibble first */
  /* E4M3 bytes, [E, ceil(N / 128), K / 64, 32, 4, 4]. That of row r and block c is at
   * [r / 128, c / 4, r % 32, r % 128 / 32, c % 4]. */
  const void* scales;
  const float* global_scale; /* [E] */
} anyfp4_in_place_weight;

ANYFP4_API void anyfp4_layer_destroy(anyfp4_layer* layer);

/* Its strings live as long as the layer. */
typedef struct anyfp4_layer_info {
  size_t size;
  const char* device; /* "cpu" or "cuda:N" */
  const char* precision;
  const char* layout;
  int64_t inputs;
  int64_t outputs;
  int64_t experts;     /* 0 for a linear layer */
  size_t packed_bytes; /* of all its storage */
  size_t workspace_limit;
  size_t storage_count; /* this and the next are 0 for a layer that reads in place */
  size_t weight_count;  /* a linear layer's parts, or an MoE's gate (if it has one), up and down */
  int64_t batch_invariant;
  int64_t activates; /* nonzero for a layer from anyfp4_activated_create() */
  /* The rows of storage that a shared expert takes, after those of `experts`. If there is one, its
   * weights follow the routed ones, and weight_count is twice as large. */
  int64_t shared_rows;
  int64_t expert_width; /* I, the columns of a routed expert's down; 0 for a linear layer */
  int64_t first_rows;   /* of all of a linear layer's parts, or of a routed expert's gate and up */
  int64_t atomic_sum;
} anyfp4_layer_info;

ANYFP4_API anyfp4_status anyfp4_layer_get_info(const anyfp4_layer* layer, anyfp4_layer_info* info);

/* Options that would make the same MoE, or activated layer, again, but for a shared expert. */
ANYFP4_API anyfp4_status anyfp4_layer_get_moe_options(const anyfp4_layer* layer,
                                                      anyfp4_moe_options* options);

/* ---- Packed weights ---- */

/* A layer's storage is a few arrays, each with a row for every expert, or just one. An expert's
 * rows hold all of it, so they can move within the layer or to another with the same shapes, format
 * and layout. What they hold may change in any release: store what anyfp4_layer_unpack() gives. */
typedef struct anyfp4_storage {
  size_t size;
  void* data;
  int64_t rows;
  size_t row_bytes;
} anyfp4_storage;

/* In the order in which they were allocated. */
ANYFP4_API anyfp4_status anyfp4_layer_get_storage(const anyfp4_layer* layer, size_t index,
                                                  anyfp4_storage* storage);

/* Makes a second layer like the first, on `arrays`: the caller's copies of its storage, on the same
 * device. With a `count` of 0 the two share their storage.
 *
 * Kernels are chosen by facts about all of a layer's experts, which this reads again. So once
 * storage holds experts that it didn't hold before, use only a layer that was rebound since, and
 * capture graphs again. Writes to the arrays must be complete; the call waits for a small copy. */
ANYFP4_API anyfp4_status anyfp4_layer_rebind(const anyfp4_layer* layer, void* const* arrays,
                                             size_t count, anyfp4_layer** rebound);

/* One of the weights that a layer was made from. The fields are those of anyfp4_weight. */
typedef struct anyfp4_weight_info {
  size_t size;
  const char* format;
  int64_t experts; /* at least 1 */
  int64_t rows;
  int64_t columns;
  int32_t block;
  int32_t high_nibble_first;
  int32_t has_input_scale;
  int32_t has_input_scale_fp8;
  int32_t has_pre_quant_scale;
  int32_t has_bias;
} anyfp4_weight_info;

ANYFP4_API anyfp4_status anyfp4_layer_get_weight_info(const anyfp4_layer* layer, size_t index,
                                                      anyfp4_weight_info* info);

/* Contiguous arrays to fill, shaped and placed as those of anyfp4_weight. Any may be NULL, but
 * `codes` and `scales` go together. A value that was never given comes out as 0, or as a
 * pre_quant_scale of 1. */
typedef struct anyfp4_weight_arrays {
  size_t size;
  void* codes;
  void* scales;
  float* global_scale;
  float* input_scale;
  float* input_scale_fp8;
  float* pre_quant_scale;
  float* bias;
} anyfp4_weight_arrays;

/* Gives that weight back, bit for bit, and waits until that is done. */
ANYFP4_API anyfp4_status anyfp4_layer_unpack(const anyfp4_layer* layer, size_t index,
                                             const anyfp4_weight_arrays* arrays);

/* ---- Running layers ---- */

typedef struct anyfp4_route_call anyfp4_route_call;

/* Every array is on the layer's device. On a GPU, `x`, its rows and `workspace` must start at
 * multiples of 16 bytes. `out` and `workspace` must not overlap each other or any input. */
typedef struct anyfp4_call {
  size_t size;
  int64_t tokens;
  const void* x;      /* [tokens, inputs] */
  int64_t x_stride;   /* elements from one row to the next; 0 means contiguous */
  void* out;          /* [tokens, outputs] */
  int64_t out_stride; /* likewise */
  void* workspace;
  size_t workspace_bytes;
  void* stream;                /* a cudaStream_t; unused on the CPU */
  const char* kernel;          /* forces a kernel by name; NULL lets the planner choose */
  int32_t dtype;               /* of `x` and `out`: BF16 or FP16, and on the CPU also FP32 */
  int32_t no_dependent_launch; /* nonzero turns programmatic dependent launch off */

  /* MoE layers only. An id that names no local expert is an empty slot, whatever its weight. */
  int64_t top_k;
  const void* expert_ids;     /* [tokens, top_k] */
  const void* expert_weights; /* [tokens, top_k] */
  const int32_t* expert_map;  /* NULL, or the local expert (or -1) of each global id */
  int64_t expert_map_size;
  int32_t ids_dtype;     /* INT32 or INT64 */
  int32_t weights_dtype; /* BF16, FP16 or FP32 */

  /* Layers that read in place only. */
  const anyfp4_in_place_weight* weight;      /* a linear layer's, or the experts' gate and up */
  const anyfp4_in_place_weight* down_weight; /* an MoE's */

  /* NULL, or routing that the call does first, in the same launches where it can. It then gives
   * top_k, and its outputs stand for expert_ids and expert_weights. It has a logit for each entry
   * of the expert map, if there is one. Its device, tokens, stream and launch are the call's. */
  const anyfp4_route_call* route;
  const void*
      shared_weights; /* NULL for ones, or [tokens]: multiplies the shared expert's output */
  int64_t shared_weights_dtype;

  /* For an adapter of an MoE's experts, such as LoRA. Each is NULL, or contiguous in the call's
   * dtype and aligned like `x`. An empty slot's row isn't touched. Only some kernels serve them. */
  const void* addend; /* [tokens, top_k, gate's and up's rows]: added before the activation */
  void* intermediate; /* [tokens, top_k, up's rows]: receives the activation's results */
} anyfp4_call;

/* Enough workspace for any call with at most these tokens and top_k, on any kernel. It needs no
 * initializing and holds nothing between calls, so layers on one stream may share it. */
ANYFP4_API anyfp4_status anyfp4_layer_workspace_bytes(const anyfp4_layer* layer, int64_t tokens,
                                                      int64_t top_k, size_t* bytes);

/* Enough for this one call, which for an MoE in BF16 can be half as much. A smaller batch may need
 * more. It reads only `tokens`, `top_k`, `dtype`, `kernel` and whether there is an expert map, and
 * of what size. */
ANYFP4_API anyfp4_status anyfp4_layer_call_workspace_bytes(const anyfp4_layer* layer,
                                                           const anyfp4_call* call, size_t* bytes);

/* Allocates nothing. On a GPU it only enqueues kernels, so it can be captured in a graph. */
ANYFP4_API anyfp4_status anyfp4_layer_run(const anyfp4_layer* layer, const anyfp4_call* call);

/* Which kernel the call would run, and why not the others, as JSON. It reads only `tokens`,
 * `top_k`, `dtype` and `kernel`. */
ANYFP4_API anyfp4_status anyfp4_layer_plan(const anyfp4_layer* layer, const anyfp4_call* call,
                                           const char** json);

/* ---- Routing ---- */

/* logits = x weight^T + bias, summed in FP32 and rounded once. It is made for decode batches: it
 * starts under the kernel before it, and lets the routing start under itself. Every array is on
 * `device`. On a GPU, `x`, its rows and `weight` must start at multiples of 16 bytes. */
typedef struct anyfp4_logits_call {
  size_t size;
  const char* device; /* as for a layer */
  int64_t tokens;
  int32_t experts;
  int32_t inputs;              /* a multiple of 8 */
  const void* x;               /* [tokens, inputs] */
  int64_t x_stride;            /* elements from one row to the next; 0 means contiguous */
  const void* weight;          /* [experts, inputs] */
  const void* bias;            /* [experts] or NULL */
  void* logits;                /* [tokens, experts]; must not overlap the others */
  int32_t dtype;               /* of the first three: BF16 or FP16, and on the CPU also FP32 */
  int32_t logits_dtype;        /* the same, or FP32 */
  void* stream;                /* a cudaStream_t; unused on the CPU */
  int64_t no_dependent_launch; /* nonzero turns programmatic dependent launch off */
} anyfp4_logits_call;

/* Allocates nothing. On a GPU it enqueues one kernel, so it can be captured in a graph. */
ANYFP4_API anyfp4_status anyfp4_router_logits(const anyfp4_logits_call* call);

/* An expert's score is a function of z = logit + logit_bias. The top_k experts with the largest
 * score + correction_bias are chosen, best first; the lower id wins a tie, and NaNs come last.
 * A weight is score / (the sum of the chosen scores) x scale x expert_scale.
 * Every array is on `device`, and the outputs must not overlap each other or any input. */
struct anyfp4_route_call {
  size_t size;
  const char* device;  /* as for a layer */
  const char* scoring; /* "softmax" (the default), "sigmoid" or "sqrt_softplus" */
  int64_t tokens;
  int32_t experts;
  int32_t top_k;
  const void* logits;    /* [tokens, experts] */
  int64_t logits_stride; /* elements from one row to the next; 0 means contiguous */
  int32_t logits_dtype;  /* BF16, FP16 or FP32 */
  int32_t no_normalize;  /* nonzero: weights are not divided by the sum */
  /* Experts lie in equal groups, and only the top_groups whose two best add up to most are chosen
   * from. 0 means one group, and all groups. */
  int32_t groups;
  int32_t top_groups;
  float scale;                  /* 0 means 1 */
  int32_t no_dependent_launch;  /* nonzero turns programmatic dependent launch off */
  const float* logit_bias;      /* [experts] or NULL */
  const float* correction_bias; /* likewise */
  const float* expert_scale;    /* likewise */
  int32_t* expert_ids;          /* [tokens, top_k] */
  float* expert_weights;        /* [tokens, top_k] */
  void* stream;                 /* a cudaStream_t; unused on the CPU */
  /* [tokens] or NULL. A token with a nonzero byte only pads the batch, and gets ids of -1 and
   * weights of 0, so that no expert is read for it. */
  const uint8_t* padding;
};

/* Allocates nothing. On a GPU it enqueues one kernel, so it can be captured in a graph. */
ANYFP4_API anyfp4_status anyfp4_route(const anyfp4_route_call* call);

/* ---- Checkpoints ---- */

ANYFP4_API anyfp4_status anyfp4_checkpoint_open(const char* folder, anyfp4_checkpoint** checkpoint);

/* Layers made from the checkpoint stay valid. */
ANYFP4_API void anyfp4_checkpoint_close(anyfp4_checkpoint* checkpoint);

/* The dialect and every layer, FP4 or not, as JSON. */
ANYFP4_API anyfp4_status anyfp4_checkpoint_describe(const anyfp4_checkpoint* checkpoint,
                                                    const char** json);

/* Makes one linear layer of `count` modules, fused along N. */
ANYFP4_API anyfp4_status anyfp4_checkpoint_linear(const anyfp4_checkpoint* checkpoint,
                                                  const char* const* names, size_t count,
                                                  const anyfp4_layer_options* options,
                                                  anyfp4_layer** layer);

ANYFP4_API anyfp4_status anyfp4_checkpoint_moe(const anyfp4_checkpoint* checkpoint,
                                               const char* name,
                                               const anyfp4_layer_options* options,
                                               anyfp4_layer** layer);

/* These five are for engines that load a model's other tensors, or that split layers among GPUs.
 * Through them an engine needs no rule about any dialect, and reads the same files as we do. */

/* As JSON: "matrices", every FP4 matrix; "files", the other tensors that count in each file; and
 * "fp8", those of them that are FP8 weights, each with the tensors that belong to it. */
ANYFP4_API anyfp4_status anyfp4_checkpoint_contents(const anyfp4_checkpoint* checkpoint,
                                                    const char** json);

/* The same "files" for any folder of safetensors files, FP4 or not, and "fp4": whether any of its
 * tensors look like FP4 codes with their scales. */
ANYFP4_API anyfp4_status anyfp4_list_tensors(const char* folder, const char** json);

/* A view of one matrix. Its codes and scales are valid until the checkpoint is closed, and its
 * floats as long as a string is. */
ANYFP4_API anyfp4_status anyfp4_checkpoint_weight(const anyfp4_checkpoint* checkpoint,
                                                  const char* name, anyfp4_weight* weight);

/* Writes one matrix as [rows, columns] of `dtype`, in host memory, for a module that isn't a linear
 * layer. Its pre_quant_scale is included. The name of a tensor of FP8 weights works too. */
ANYFP4_API anyfp4_status anyfp4_checkpoint_dequantize(const anyfp4_checkpoint* checkpoint,
                                                      const char* name, int32_t dtype, void* out);

/* What a config declares for one module, as JSON: "dialect", and a "scheme" that is null unless it
 * is FP4. `config` is the text of a config.json. For weights that don't come from a folder. */
ANYFP4_API anyfp4_status anyfp4_describe_declaration(const char* config, const char* module,
                                                     const char** json);

typedef struct anyfp4_plan_options {
  size_t size;
  const char* gpu;         /* such as "rtx5090", "sm_120" or "cpu"; NULL: this machine's device */
  const char* precision;   /* NULL: what the checkpoint declares */
  int64_t tokens;          /* 0: a decode batch and a prefill batch */
  int64_t tensor_parallel; /* 0 means 1 */
  int64_t expert_parallel; /* likewise: the ranks among which whole experts are dealt */
} anyfp4_plan_options;

/* The kernels and memory of a whole model, as JSON. It needs only the config files, and no GPU. */
ANYFP4_API anyfp4_status anyfp4_plan_model(const char* folder, const anyfp4_plan_options* options,
                                           const char** json);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif /* ANYFP4_ANYFP4_H_ */
