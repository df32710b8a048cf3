// The files of a quantized model that aren't tensors.
#pragma once

#include "quantize/selection.h"

namespace anyfp4::core {

// Writes the configs that declare the format, and copies the tokenizer and the like.
void write_configs(const Config& config, const std::filesystem::path& folder, Format format,
                   const Selection& selection);

}  // namespace anyfp4::core
