#include "jobs/h3/train/state.h"

#include "core/error.h"
#include "io/format_version.h"

namespace halfbyte::jobs {
namespace {

constexpr const char* kKey = "halfbyte.train_state";
constexpr int64_t kFormatVersion = 1;

/// Of each tensor that `TrainedLora::split` gives.
std::vector<std::string> factor_names(const models::h3::TrainedLora& lora) {
  std::vector<std::string> names;
  for (const models::h3::LoraTarget& target : lora.targets()) {
    for (const char* factor : {".a", ".b"}) names.push_back(target.module() + factor);
  }
  return names;
}

}  // namespace

TrainState read_train_state(const std::string& path) {
  const io::SafetensorsFile file(path);
  const auto found = file.metadata().find(kKey);
  require(found != file.metadata().end(), path, " is not the state of a training run: its metadata lacks ", kKey);
  const Json header = Json::parse(found->second, path);
  io::require_known_version(path, header.at("format_version").integer(), kFormatVersion);
  return {header.at("steps_done").integer(), header.at("settings"), header.at("origin"), header["inputs"]};
}

void save_train_state(const std::string& path, const TrainState& state, const models::h3::TrainedLora& lora,
                      const nn::AdamW& optimizer) {
  const std::vector<std::string> names = factor_names(lora);
  const std::vector<Tensor> values = lora.split(lora.values());
  std::vector<io::NamedTensor> tensors;
  for (size_t index = 0; index < names.size(); ++index) {
    tensors.push_back({names[index], values[index]});
    tensors.push_back({names[index] + ".first_moment", optimizer.state().first_moments[index]});
    tensors.push_back({names[index] + ".second_moment", optimizer.state().second_moments[index]});
  }
  const Json header = Json::Object{{"format_version", kFormatVersion},
                                   {"steps_done", state.steps_done},
                                   {"settings", state.settings},
                                   {"origin", state.origin},
                                   {"inputs", state.inputs}};
  io::write_safetensors(path, tensors, {{kKey, header.dump()}});
}

void load_train_tensors(const std::string& path, const models::h3::TrainedLora& lora, nn::AdamW& optimizer) {
  const io::SafetensorsFile file(path);
  const std::vector<std::string> names = factor_names(lora);
  const std::vector<Tensor> values = lora.split(lora.values());
  nn::AdamW::State moments{read_train_state(path).steps_done};
  for (size_t index = 0; index < names.size(); ++index) {
    const auto read = [&](const std::string& name) {
      Tensor stored = file.tensor(name);
      require(stored.dtype() == DType::f32 && stored.shape() == values[index].shape(), path, ": ", name, " is ",
              name_of(stored.dtype()), " ", stored.shape(), ", but this run needs f32 ", values[index].shape());
      return stored;
    };
    copy(read(names[index]), values[index]);
    moments.first_moments.push_back(read(names[index] + ".first_moment"));
    moments.second_moments.push_back(read(names[index] + ".second_moment"));
  }
  optimizer.restore(moments);
}

}  // namespace halfbyte::jobs
