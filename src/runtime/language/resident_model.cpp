#include "runtime/language/resident_model.h"

#include <cstdio>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "io/tensor_files.h"
#include "runtime/measure.h"

namespace halfbyte::runtime {
namespace {

Options options_for(const io::Checkpoint& checkpoint, const LoadOptions& asked) {
  models::language_family_of(checkpoint);
  require_applicable(asked, checkpoint);
  return resolve(asked, models::defaults_for(checkpoint));
}

}  // namespace

ResidentModel::ResidentModel(const io::Checkpoint& checkpoint, const LoadOptions& asked, const Progress& progress,
                             const LoraChoices& loras) try
    : checkpoint_(checkpoint), ctx_(options_for(checkpoint, asked)) {
  try {
    const std::string path = checkpoint.folder() + "/generation_config.json";
    if (io::path_exists(path)) generation_config_ = Json::read_file(path);
  } catch (const Error& error) {
    generation_config_fault_ = error.what();
  }
  const Stopwatch watch;
  if (!loras.empty()) models::require_option(checkpoint, "lora");
  nn::LoraSet set;
  for (const auto& [path, strength] : loras) set.add(path, strength, ctx_.threads());
  model_ = models::load_language_model(ctx_, checkpoint_, nn::LoaderOptions{.loras = &set, .progress = progress});
  load_seconds_ = watch.seconds();
  spare_bytes_ = available_bytes(ctx_.device());
} catch (const OutOfMemory& shortage) {
  shortage.advise(
      cat("The weights of ", checkpoint.path(), " take about ", format_bytes(checkpoint.files().file_bytes()),
          models::family_of(checkpoint).takes("max_memory")
              ? "; a lower --max-memory streams more of its experts"
              : "; use a smaller model, or quantise more of this one with `halfbyte convert --quantize-embedding`"));
}

const models::DraftHead* ResidentModel::draft_head() {
  if (draft_head_) return draft_head_->get();
  draft_head_.emplace();
  if (!model_->can_record_steps() || ctx_.options().max_memory_bytes > 0) return nullptr;
  try {
    draft_head_ = model_->load_draft_head(ctx_, checkpoint_, /*quantizes=*/true);
  } catch (const Error& error) {
    static_cast<void>(
        std::fputs(cat("halfbyte: going on without the draft head: ", error.what(), "\n").c_str(), stderr));
  }
  ctx_.synchronize();
  ctx_.arena().trim();
  return draft_head_->get();
}

const Json& ResidentModel::generation_config() const {
  require(generation_config_fault_.empty(), generation_config_fault_);
  return generation_config_;
}

void ResidentModel::check_ids(std::span<const int32_t> ids) const {
  for (const int32_t id : ids) {
    if (id >= 0 && id < model_->vocabulary()) continue;
    fail("the token id ", id, " is outside the vocabulary of ", checkpoint_.path(), ", which has ids 0 to ",
         model_->vocabulary() - 1);
  }
}

std::vector<int32_t> token_ids(const Tensor& ids, const std::string& name) {
  const bool is_wide = ids.dtype() == DType::i64;
  require(is_wide || ids.dtype() == DType::i32, name, " is ", name_of(ids.dtype()), ", but token ids are i32 or i64");
  require(ids.size() > 0 && (ids.rank() == 1 || (ids.rank() == 2 && ids.rows() == 1)), name, " is ", ids.shape(),
          ", but must be one sequence of at least one token");
  std::vector<int32_t> values;
  for (int64_t i = 0; i < ids.size(); ++i) {
    const int64_t id = is_wide ? ids.data<int64_t>()[i] : ids.data<int32_t>()[i];
    require(id >= 0 && id <= INT32_MAX, name, " holds ", id, ", which is no token id");
    values.push_back(static_cast<int32_t>(id));
  }
  return values;
}

}  // namespace halfbyte::runtime
