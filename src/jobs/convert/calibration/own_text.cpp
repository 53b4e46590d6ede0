#include "jobs/convert/calibration/own_text.h"

#include <algorithm>

#include "runtime/language/decoder.h"
#include "runtime/language/token_sampler.h"

namespace halfbyte::jobs {
namespace {

/// Enough that decoding is bound by arithmetic on a CPU, and few enough to bound the cache.
constexpr int64_t kMostSequences = 64;
/// Tokenizers number their tokens by falling frequency, after the bytes and perhaps some special ones.
constexpr int64_t kFirstCommonId = 300;
constexpr int64_t kEndOfCommonIds = 8000;
/// Passages with an opener are to stay on their subject, as real text does. The others are to reach rare tokens.
constexpr double kOpenedTemperature = 0.7;

/// For each place of a passage, the token that stands there whatever the model predicts.
struct Script {
  static constexpr int32_t kFree = -1;

  std::vector<int32_t> ids;
  int64_t restart = 0;  ///< where its second document begins, if it has one
  double temperature = 1;
};

Script script_of(const CalibrationText& text, int64_t passage, int64_t length, int64_t vocabulary) {
  Script script{std::vector(length, Script::kFree)};
  // Two passages make a row, so of every four the middle ones give each kind a turn at a row's start.
  if (!text.openers.empty() && (passage + 1) % 4 >= 2) {
    const std::vector<int32_t>& opener = text.openers[passage / 2 % text.openers.size()];
    // A tokenizer can have tokens, such as a chat's, that were never added to the model.
    const auto known = std::ranges::find_if(opener, [&](int32_t id) { return id >= vocabulary; }) - opener.begin();
    std::copy_n(opener.begin(), std::min<int64_t>(known, length / 2), script.ids.begin());
    if (script.ids[0] != Script::kFree) return {script.ids, 0, kOpenedTemperature};
  }
  script.restart = length / 2;
  const int64_t first = std::min(kFirstCommonId, vocabulary / 8);
  const int64_t count = std::min(kEndOfCommonIds, vocabulary) - first;
  for (int64_t place : {int64_t{0}, script.restart}) {
    const uint64_t draw = Random(passage).bits(place);
    if (text.opening_id) script.ids[place++] = *text.opening_id;
    if (place < length) script.ids[place] = static_cast<int32_t>(first + draw % count);
  }
  return script;
}

}  // namespace

std::vector<int32_t> write_own_text(runtime::ResidentModel& writer, const CalibrationText& text, int64_t passages,
                                    int64_t length, const Progress& progress) {
  const int64_t at_once = ceil_div(passages, ceil_div(passages, kMostSequences));
  ThreadPool& threads = writer.ctx().threads();
  runtime::Decoder decoder(writer, {}, {at_once});
  decoder.reserve(length);
  std::vector<int32_t> written;
  for (int64_t first = 0; first < passages; first += at_once) {
    const int64_t count = std::min(at_once, passages - first);
    std::vector<Script> scripts;
    for (int64_t i = 0; i < count; ++i)
      scripts.push_back(script_of(text, first + i, length, writer.model().vocabulary()));
    std::vector<runtime::TokenSampler> samplers;
    for (const Script& script : scripts) samplers.emplace_back(runtime::SamplerSettings{script.temperature});
    std::vector<runtime::StepRow> tokens(count);
    std::vector<std::span<const float>> logits(count);
    for (int64_t place = 0; place + 1 < length; ++place) {
      for (int64_t i = 0; i < count; ++i) {
        if (place == 0 || place == scripts[i].restart) decoder.rewind(0, i);
        tokens[i] = {i, scripts[i].ids[place]};
      }
      decoder.launch(tokens);
      decoder.await();
      for (int64_t i = 0; i < count; ++i) logits[i] = decoder.next_logits(i);
      threads.run(count, [&](int64_t i, int /*worker*/) {
        int32_t& next = scripts[i].ids[place + 1];
        if (next == Script::kFree) next = samplers[i].pick(logits[i], (first + i) * length + place);
      });
      progress(first * length + count * place, passages * length);
    }
    for (const Script& script : scripts) written.insert(written.end(), script.ids.begin(), script.ids.end());
  }
  return written;
}

}  // namespace halfbyte::jobs
