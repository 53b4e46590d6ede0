#include "jobs/train/outputs.h"

#include "core/error.h"
#include "io/staging.h"
#include "io/tensor_files.h"

namespace halfbyte::jobs {

bool TrainOutputs::has_state() const { return io::path_exists(state()); }

void TrainOutputs::require_fresh() const {
  require(!has_state(), folder_, " holds a training run: continue it with --resume, or choose another folder");
  require(!io::path_exists(lora()) || io::SafetensorsFile(lora()).metadata().contains(kProbeMark), lora(),
          " would be replaced: move it, or choose another folder");
  io::require_writable(state());
}

Json TrainOutputs::write_lora(const models::h3::TrainedLora& trained, const io::Metadata& metadata) const {
  const std::string diffusers = folder_ + "/diffusers/pytorch_lora_weights.safetensors";
  trained.save_for_comfyui(lora(), metadata);
  trained.save_for_diffusers(diffusers, metadata);
  return Json::Object{{"comfyui", lora()}, {"diffusers", diffusers}};
}

}  // namespace halfbyte::jobs
