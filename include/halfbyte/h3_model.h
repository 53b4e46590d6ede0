#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "halfbyte/error.h"
#include "halfbyte/load_options.h"

namespace halfbyte {

struct LoraOptions {
  std::string name{};  ///< by default the file's, without its suffix
  double strength = 1;
  std::optional<double> alpha{};  ///< overrides the file's
  std::string qkv_order{};        ///< of the rows of a fused B
  std::string time_grid{};        ///< the file that full-width AdaLN pairs need on a pruned model
};

/// The flags of the `sample` command. What is 0 or empty follows the model, its LoRAs and then the command's default.
struct H3SampleOptions {
  int64_t width = 1344;
  int64_t height = 768;
  int64_t frames = 124;
  int64_t steps = 0;
  uint64_t seed = 0;
  std::string sampler{};   ///< "res_multistep" or "euler"
  std::string schedule{};  ///< "simple" or "linspace"
  double shift_video = 0;
  double shift_audio = 0;
  std::string text{};         ///< a safetensors file of embeddings
  int64_t text_tokens = 100;  ///< rows of random text, without `text`
  std::string output{};       ///< a safetensors file to write the latents to
  /// Called after each step. It may throw to stop the run.
  std::function<void(int64_t done, int64_t total)> progress{};
  std::vector<double> sigmas{};  ///< noise levels before the shift, from 1 down
  std::string preset{};          ///< "fasth3-v2" or "fasth3-4step"
  std::string sparse = "auto";   ///< or "none", "sol", "vsa"
  std::optional<double> sol_tau{};
  std::optional<double> vsa_sparsity{};
  std::optional<double> step_cache{};  ///< its threshold, such as 0.04
  bool fast = false;
  bool audit = false;  ///< adds `audit` to the report
};

struct H3Latents {
  std::vector<float> video;
  std::vector<int64_t> video_shape;  ///< 1, channels, frames, height, width
  std::vector<float> audio;
  std::vector<int64_t> audio_shape;  ///< 1, channels, 2, steps
  std::string report;                ///< the JSON object that `halfbyte sample --json` prints
};

/// A MiniMax-H3 denoiser. Its blocks reach the device in the first run, and stay. Threads may share it; their calls
/// take turns. Bad input throws `Error`.
class H3Model {
 public:
  explicit H3Model(const std::string& path, const LoadOptions& options = {});
  H3Model(H3Model&& other) noexcept;
  H3Model& operator=(H3Model&& other) noexcept;
  ~H3Model();

  /// Stacks a LoRA on the active ones, and returns its receipt as a JSON object.
  std::string load_lora(const std::string& path, const LoraOptions& options = {});
  /// Makes exactly these of the loaded LoRAs active, at these strengths.
  void set_loras(const std::vector<std::pair<std::string, double>>& strengths);

  H3Latents sample(const H3SampleOptions& options = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfbyte
