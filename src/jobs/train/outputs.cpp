#include "jobs/train/outputs.h"

#include <unistd.h>

#include "core/error.h"
#include "io/staging.h"

namespace halfbyte::jobs {

bool TrainOutputs::has_state() const { return access(state().c_str(), F_OK) == 0; }

void TrainOutputs::require_fresh() const {
  require(!has_state(), folder_, " holds a training run: continue it with --resume, or choose another folder");
  io::require_writable(state());
}

Json TrainOutputs::write_lora(const models::h3::TrainedLora& lora, const io::Metadata& metadata) const {
  const std::string comfyui = folder_ + "/lora.safetensors";
  const std::string diffusers = folder_ + "/diffusers/pytorch_lora_weights.safetensors";
  lora.save_for_comfyui(comfyui, metadata);
  lora.save_for_diffusers(diffusers, metadata);
  return Json::Object{{"comfyui", comfyui}, {"diffusers", diffusers}};
}

}  // namespace halfbyte::jobs
