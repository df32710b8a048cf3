#include "cuda/jobs/launch.h"
#include "families/sm120_tiled/kernels.h"

namespace anyfp4::core::sm120_tiled {

const Launcher& launcher() {
  static const jobs::JobsLauncher instance({design_of, entry, quantize_entry});
  return instance;
}

}  // namespace anyfp4::core::sm120_tiled
