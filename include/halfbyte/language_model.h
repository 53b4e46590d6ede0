#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "halfbyte/error.h"
#include "halfbyte/load_options.h"
#include "halfbyte/sampling.h"

namespace halfbyte {

struct GenerateOptions {
  Sampling sampling{};
  int64_t max_tokens = INT64_MAX;  ///< if left so, the limit in the model's generation_config.json
  /// Gets each new token but the one that ends the text. Returning false stops the generation.
  std::function<bool(int32_t id)> on_token{};
  /// A JSON object whose keys replace that file's, such as {"min_p": 0.05, "num_beams": null}; or empty.
  std::string generation_config{};
  /// Tokens to guess ahead and verify in one step, 0 to 7. If left open, as many as pay.
  std::optional<int64_t> drafts{};
  /// Gets each new token's log-probability, with those of the `top_logprobs` likeliest, which may be 0 to 20.
  std::function<void(const TokenLogprobs&)> on_logprobs{};
  int64_t top_logprobs = 0;
};

struct BatchOptions {
  Sampling sampling{};
  int64_t max_tokens = INT64_MAX;
  int64_t batch = 16;
  /// As in `GenerateOptions`, with the index of the prompt. Returning false stops that one alone.
  std::function<bool(int64_t prompt, int32_t id)> on_token{};
  std::string generation_config{};
};

/// A language model on its device, working on token ids. Threads may share it; their calls take turns. Bad input throws
/// `Error`.
class LanguageModel {
 public:
  /// `path` is a folder, or a safetensors file with its config.json beside it.
  explicit LanguageModel(const std::string& path, const LoadOptions& options = {});
  LanguageModel(LanguageModel&& other) noexcept;
  LanguageModel& operator=(LanguageModel&& other) noexcept;
  ~LanguageModel();

  int64_t vocabulary() const;
  /// The device, dtype, precision, recipes and kernels of the work so far, as a JSON object.
  std::string describe_run() const;

  /// The tokens that follow `prompt`, up to and with the model's end of text.
  std::vector<int32_t> generate(std::span<const int32_t> prompt, const GenerateOptions& options = {});
  /// What `generate` gives for each prompt, with up to `options.batch` of them decoded together.
  std::vector<std::vector<int32_t>> generate_batch(std::span<const std::vector<int32_t>> prompts,
                                                   const BatchOptions& options = {});
  /// Row-major [ids, vocabulary]: row i predicts the token after ids[i].
  std::vector<float> logits(std::span<const int32_t> ids);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfbyte
