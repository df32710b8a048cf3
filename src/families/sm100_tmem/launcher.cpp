#include "cuda/jobs/launch.h"
#include "families/sm100_tmem/kernels.h"

namespace anyfp4::core::sm100_tmem {

const Launcher& launcher() {
  static const jobs::JobsLauncher instance({design_of, entry, quantize_entry});
  return instance;
}

}  // namespace anyfp4::core::sm100_tmem
