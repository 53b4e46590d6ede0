#include "support/tiny_models.h"

#include "jobs/synth/h3.h"

namespace halfbyte::test {

jobs::SynthInventory tiny_qwen3() {
  jobs::SynthInventory model{.config = Json::parse(R"({"model_type": "qwen3", "vocab_size": 150, "hidden_size": 192,
      "intermediate_size": 320, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
      "tie_word_embeddings": true, "use_sliding_window": true, "sliding_window": 40, "max_window_layers": 1})",
                                                   "test")};
  model.tensors = {{"model.embed_tokens.weight", {kTinyVocabulary, 192}, DType::bf16, 0, 0.1F},
                   {"model.norm.weight", {192}, DType::bf16, 1, 0.1F}};
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    for (const jobs::SynthLayer& norm : {jobs::SynthLayer{"input_layernorm", 192},
                                         {"post_attention_layernorm", 192},
                                         {"self_attn.q_norm", 128},
                                         {"self_attn.k_norm", 128}}) {
      model.tensors.push_back({layer + norm.name + ".weight", {norm.rows}, DType::bf16, 1, 0.1F});
    }
    for (const jobs::SynthLayer& part : {jobs::SynthLayer{"self_attn.q_proj", 512, 192},
                                         {"self_attn.k_proj", 256, 192},
                                         {"self_attn.v_proj", 256, 192},
                                         {"self_attn.o_proj", 192, 512},
                                         {"mlp.gate_proj", 320, 192},
                                         {"mlp.up_proj", 320, 192},
                                         {"mlp.down_proj", 192, 320}}) {
      model.layers.push_back({layer + part.name, part.rows, part.cols});
    }
  }
  return model;
}

TinyModels::TinyModels() {
  constexpr models::h3::Config kDenoiser{
      .hidden = 256, .blocks = 4, .refiner_blocks = 1, .heads = 2, .ffn = 256, .text_width = 64};
  jobs::synth(tiny_qwen3(), language);
  jobs::synth(jobs::describe_h3(kDenoiser), denoiser);
  jobs::synth(jobs::describe_h3_lora(kDenoiser, 8), lora);
}

const TinyModels& tiny_models() {
  static const TinyModels kModels;
  return kModels;
}

LoadOptions load_options(const Backend& backend, int threads) {
  return {.device = name_of(backend.device), .kernels = std::string(name_of(backend.kernels)), .threads = threads};
}

H3SampleOptions tiny_clip(uint64_t seed) {
  return {.width = 32, .height = 32, .frames = 5, .steps = 1, .seed = seed, .text_tokens = 3};
}

}  // namespace halfbyte::test
