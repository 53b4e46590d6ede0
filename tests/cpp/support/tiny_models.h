// Small random models for tests of whole jobs.
#pragma once

#include <string>

#include "halfbyte/h3_model.h"
#include "jobs/synth/synth.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::test {

constexpr int64_t kTinyVocabulary = 150;

/// A Qwen3 with real head sizes, whose second layer has a window.
models::SynthModel tiny_qwen3();

struct TinyModels {
  TinyModels();

  ScratchFolder folder;
  std::string language = folder / "qwen3";
  std::string denoiser = folder / "h3.safetensors";
  std::string lora = folder / "lora.safetensors";
};

/// Written once for all tests.
const TinyModels& tiny_models();

LoadOptions load_options(const Backend& backend, int threads);
H3SampleOptions tiny_clip(uint64_t seed = 0);

}  // namespace halfbyte::test
