#include "io/checkpoint.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "io/layer_reader.h"
#include "io/survey.h"

namespace halfbyte::io {
namespace {

std::string describe_expected(const Shape& expected) {
  std::string text;
  for (const int64_t extent : expected) text += cat(text.empty() ? "" : ", ", extent == kAny ? "any" : cat(extent));
  return "[" + text + "]";
}

void check_shape(const TensorFiles& files, std::string_view name, const Shape& expected) {
  const Shape& found = files.entry(name).shape;
  const auto fits = [](int64_t extent, int64_t wanted) { return wanted == kAny || extent == wanted; };
  if (!std::ranges::equal(found, expected, fits)) {
    files.refuse(name, " has the shape ", found, ", but the model needs ", describe_expected(expected));
  }
}

// True if a size that the model asks for can be the layer's, given that padding may hide the true one.
bool size_fits(int64_t wanted, int64_t known, int64_t stored, int64_t padded_to, bool known_for_sure) {
  if (wanted == kAny || wanted == known) return true;
  return !known_for_sure && known == stored && wanted > 0 && round_up(wanted, padded_to) == stored;
}

}  // namespace

struct Checkpoint::State {
  State(const std::string& path, Layout layout, Shards shards)
      : files(path, shards), declared(read_declarations(files)), found(survey(files, declared, layout)) {
    for (const auto& [name, layer] : found.layers) layer_names.push_back(name);
    used.insert(declared.old_fp8_flag);
  }

  void mark_used(std::string_view name) {
    const std::scoped_lock lock(mutex);
    used.emplace(name);
  }

  TensorFiles files;
  Declarations declared;
  Survey found;
  std::vector<std::string> layer_names;
  std::mutex mutex;
  std::set<std::string, std::less<>> used;
};

Checkpoint::Checkpoint(const std::string& path, Layout layout, Shards shards)
    : state_(std::make_shared<State>(path, layout, shards)) {}

const std::string& Checkpoint::path() const { return state_->files.path(); }
const std::string& Checkpoint::folder() const { return state_->files.folder(); }
bool Checkpoint::is_single_file() const { return state_->files.is_single_file(); }
const Json& Checkpoint::config() const { return state_->declared.config; }
const Metadata& Checkpoint::metadata() const { return state_->files.metadata(); }
Dialect Checkpoint::dialect() const { return state_->found.dialect; }
const std::vector<std::string>& Checkpoint::evidence() const { return state_->found.evidence; }
const std::vector<std::string>& Checkpoint::notes() const { return state_->found.notes; }
const std::vector<std::string>& Checkpoint::names() const { return state_->files.names(); }
bool Checkpoint::has(std::string_view name) const { return state_->files.has(name); }
const TensorEntry& Checkpoint::entry(std::string_view name) const { return state_->files.entry(name); }
const std::vector<std::string>& Checkpoint::layers() const { return state_->layer_names; }
bool Checkpoint::has_layer(std::string_view layer) const { return state_->found.layers.contains(layer); }
const LayerInfo& Checkpoint::info(std::string_view layer) const { return stored(layer).info; }
const TensorFiles& Checkpoint::files() const { return state_->files; }

Tensor Checkpoint::tensor(std::string_view name) const {
  state_->mark_used(name);
  return files().tensor(name);
}

Tensor Checkpoint::tensor(std::string_view name, const Shape& expected) const {
  check_shape(files(), name, expected);
  return tensor(name);
}

Tensor Checkpoint::floats(std::string_view name, const Shape& expected) const {
  check_shape(files(), name, expected);
  state_->mark_used(name);
  return finite_floats(files(), name);
}

const StoredLayer& Checkpoint::stored(std::string_view layer) const {
  const auto found = state_->found.layers.find(layer);
  if (found != state_->found.layers.end()) return found->second;
  const std::string weight = cat(layer, ".weight");
  files().refuse(weight, " has the shape ", entry(weight).shape, ", but a matrix is needed");
}

LinearWeights Checkpoint::linear(std::string_view layer, ThreadPool& threads, const LayerRequest& request) const {
  const StoredLayer& source = stored(layer);
  const LayerInfo& info = source.info;
  if (!size_fits(request.rows, info.rows, source.stored_rows, source.padded_to, info.has_bias) ||
      !size_fits(request.cols, info.cols, source.stored_cols, source.padded_to, info.has_pre_quant_scale)) {
    files().refuse(source.codes, " holds a matrix of the shape ", Shape{info.rows, info.cols}, ", but the model needs ",
                   describe_expected({request.rows, request.cols}));
  }
  if (info.experts == 0 && request.expert != kAny)
    files().refuse(source.codes, " is one matrix, not a stack of experts");
  if (info.experts > 0 && (request.expert < 0 || request.expert >= info.experts)) {
    files().refuse(source.codes, " is a stack of ", info.experts, " experts; choose one from 0 to ", info.experts - 1);
  }
  for (const std::string& name : source.tensors()) state_->mark_used(name);
  const LayerReader reader(files(), source, std::max<int64_t>(request.expert, 0), threads,
                           request.borrowed ? Codes::borrowed : Codes::copied);
  LinearWeights weights =
      reader.whole(request.rows == kAny ? info.rows : request.rows, request.cols == kAny ? info.cols : request.cols);
  require_unchanged(layer);
  return weights;
}

void Checkpoint::require_unchanged(std::string_view layer) const {
  std::set<const SafetensorsFile*> shards;
  for (const std::string& name : stored(layer).tensors()) shards.insert(&files().file_of(name));
  for (const SafetensorsFile* shard : shards) shard->require_unchanged();
}

std::vector<std::string> Checkpoint::unused() const {
  const std::scoped_lock lock(state_->mutex);
  std::vector<std::string> left = names();
  std::erase_if(left,
                [&](const std::string& name) { return state_->used.contains(name) || is_calibration_record(name); });
  return left;
}

void Checkpoint::require_all_used(const std::function<bool(std::string_view name)>& may_ignore) const {
  constexpr size_t kMostNamed = 4;
  std::vector<std::string> left = unused();
  if (may_ignore) std::erase_if(left, may_ignore);
  if (left.empty()) return;
  std::string others;
  for (size_t i = 1; i < std::min(left.size(), kMostNamed); ++i) others += ", " + left[i];
  if (left.size() > kMostNamed) others += cat(" and ", left.size() - kMostNamed, " more");
  files().refuse(left[0], others, left.size() == 1 ? " is" : " are",
                 " unused: the model has no place for such a tensor, and ignoring one could give wrong output");
}

}  // namespace halfbyte::io
