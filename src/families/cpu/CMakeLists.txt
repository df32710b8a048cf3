target_sources(anyfp4_core PRIVATE panel.cpp)
# The kernel keeps vectors of at least 16 bytes in arrays, so it can use neither Highway's one-lane
# fallback nor the instruction sets whose vectors have no size. Highway's assertions would need its
# compiled library.
set_property(SOURCE panel.cpp TARGET_DIRECTORY anyfp4_core PROPERTY COMPILE_DEFINITIONS
  HWY_BROKEN_EMU128=0 HWY_IS_DEBUG_BUILD=0
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSE4|HWY_NEON|HWY_EMU128))")
