// Tiny models from `synth` and `convert`, and sketches of what only other programs write.
#include <filesystem>

#include "core/error.h"
#include "fuzz/sketch.h"
#include "fuzz/targets.h"
#include "io/safetensors.h"
#include "jobs/convert/convert.h"
#include "jobs/synth/synth.h"
#include "models/deepseek_v4/family.h"
#include "models/h3/family.h"
#include "models/qwen/family.h"

namespace halfbyte::fuzz {
namespace {

constexpr models::h3::Config kH3{.hidden = 32,
                                 .blocks = 1,
                                 .refiner_blocks = 1,
                                 .heads = 1,
                                 .head_dim = 64,
                                 .ffn = 96,
                                 .text_width = 48,
                                 .rope_frequencies = 5,
                                 .time_table_rows = 9};

models::SynthModel decoder(std::string_view type, std::string_view settings) {
  constexpr std::string_view kSizes = R"("vocab_size": 20, "hidden_size": 32, "intermediate_size": 64,
      "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true, "max_position_embeddings": 100)";
  models::SynthModel model{
      .config = Json::parse(cat(R"({"model_type": ")", type, R"(", )", kSizes, ", ", settings, "}"), "the seed")};
  model.tensors = models::qwen::tensors_of(models::qwen::Config::read(model.config), "model.");
  return model;
}

models::SynthModel llama() { return decoder("llama", R"("rope_scaling": {"rope_type": "yarn", "factor": 4})"); }

models::SynthModel qwen_moe() {
  return decoder("qwen3_moe", R"("head_dim": 16, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 1,
      "moe_intermediate_size": 32, "norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": [])");
}

models::SynthModel gpt_oss() {
  models::SynthModel model = decoder("gpt_oss", R"("head_dim": 16, "num_key_value_heads": 1, "num_local_experts": 3,
      "num_experts_per_tok": 2, "sliding_window": 4, "layer_types": ["sliding_attention"], "swiglu_limit": 7)");
  model.dialect = io::Dialect::gpt_oss;
  return model;
}

models::SynthModel deepseek() {
  return models::deepseek_v4::describe_deepseek_v4(
      Json::parse(R"({"model_type": "deepseek_v4", "vocab_size": 20, "hidden_size": 32,
      "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 128, "qk_rope_head_dim": 64, "q_lora_rank": 48,
      "o_groups": 2, "o_lora_rank": 16, "sliding_window": 5, "compress_ratios": [4, 6], "index_n_heads": 3,
      "index_head_dim": 128, "index_topk": 1, "n_routed_experts": 3, "num_experts_per_tok": 2, "num_hash_layers": 1,
      "moe_intermediate_size": 80, "hc_mult": 2, "hc_sinkhorn_iters": 7, "max_position_embeddings": 100,
      "rope_scaling": {"type": "yarn", "factor": 4}})",
                  "deepseek"),
      {});
}

models::SynthModel one_layer(io::Dialect dialect) {
  return {dialect, Json::Object{}, {nn::norm_weight("layers.0.norm", 8), {"layers.0.fc", {40, 128}}}};
}

/// The sketch of `inventory`, written to `name` in a folder of its own.
std::string sketch(const std::string& scratch, const models::SynthModel& inventory, const std::string& name = "",
                   jobs::SynthOptions options = {}) {
  const std::string folder = scratch + "/seed";
  std::filesystem::remove_all(folder);
  options.threads = 1;
  jobs::synth(inventory, name.empty() ? folder : cat(folder, "/", name), options);
  return sketch_of(folder);
}

std::string tensor(std::string_view name, std::string_view type, const Shape& shape, std::string_view values = "1") {
  return cat("tensor \"", name, "\" \"", type, "\" ", shape, " [", values, "] 0\n");
}

std::string fc(std::string_view suffix, std::string_view type, const Shape& shape, std::string_view values = "1") {
  return tensor(cat("layers.0.fc", suffix), type, shape, values);
}

std::string file(std::string_view name, std::string_view text = "") { return cat("file \"", name, "\" ", text, "\n"); }

std::string configured(std::string_view settings) {
  return cat(file("config.json", cat(R"({"quantization_config":{)", settings, "}}")), file("model.safetensors"));
}

std::string marked(std::string_view marker) {
  return cat(file("model.safetensors"), "text \"layers.0.fc.comfy_quant\" ", marker, "\n");
}

std::string pair(std::string_view module, std::string_view down, std::string_view up, int64_t rows, int64_t cols) {
  return tensor(cat(module, down), "BF16", {2, cols}) + tensor(cat(module, up), "F32", {rows, 2});
}

std::string case_of(std::string_view family, std::string_view model, std::string_view order, std::string_view options) {
  const std::string text = cat(R"({"family":")", family, R"(","model":")", model, R"(","order":[)", order,
                               R"(],"options":{)", options, "}}");
  return file("case.json", text) + file("inputs.safetensors");
}

std::vector<std::string> h3_cases(const std::string& scratch) {
  const std::string model = sketch(scratch, models::h3::describe_h3(kH3), "h3.safetensors");
  const std::string lora = sketch(scratch, models::h3::describe_h3_lora(kH3, 2), "lora.safetensors");
  const auto h3_case = [](std::string_view order, std::string_view options) {
    return case_of("h3", "h3.safetensors", order, options);
  };
  const std::string clip = cat(tensor("video", "F32", {1, 24, 2, 2, 4}), tensor("audio", "F32", {1, 32, 2, 3}),
                               tensor("text", "F32", {1, 3, 48}), tensor("text_tags", "I64", {3}, "1,0"),
                               tensor("cond.0.video", "F32", {1, 24, 1, 2, 4}));
  const std::string rows = tensor("hidden", "F32", {5, 32}, "1,-2,3") + tensor("position_ids", "F64", {5, 3});
  models::h3::Config gated = kH3;
  gated.has_gates = true;
  return {
      cat(h3_case(R"("video")", R"("kind":"sample","preset":"fasth3-4step","vsa_sparsity":0.5)"), clip,
          sketch(scratch, models::h3::describe_h3(gated), "h3.safetensors")),
      cat(h3_case(R"("video")", R"("kind":"sample","sampler":"euler","steps":3,"cache":{"threshold":0.5,"warmup":1},)"
                                R"("sol":{"tau":1,"dense_steps":0,"dense_blocks":0,"min_rows":0})"),
          clip, model),
      cat(h3_case(R"("velocity.video","position_ids","blocks.0.out")",
                  R"("kind":"forward","sigma":0.5,"shift_video":12,"conditions":["image","video","audio"])"),
          clip, tensor("cond.1.video", "F32", {1, 24, 2, 4, 2}), tensor("cond.1.audio", "F32", {1, 32, 2, 2}),
          tensor("cond.2.audio", "F32", {1, 32, 2, 1}), model),
      cat(h3_case(R"("sigmas","step.0.video","audio")",
                  R"("kind":"sample","sampler":"res_multistep","steps":2,"conditions":["first"],)"
                  R"("loras":[{"file":"lora.safetensors","strength":0.5,"alpha":4}])"),
          clip, lora, model),
      cat(h3_case(R"("blocks.0.fc1")", R"("kind":"capture","block":0)"), rows, tensor("timesteps", "F32", {2}),
          tensor("segments", "I64", {2, 3}, "0,2,1,2,5,3"), model),
      cat(h3_case(R"("step.0.loss","step.1.to_q.a")",
                  R"("kind":"train_block","targets":["to_q"],"scale":2,"steps":2,"lr":0.01,"betas":[0.9,0.99])"),
          rows, tensor("temb", "F32", {1, 8}), tensor("adaln_rows", "I64", {5}, "0,2"),
          pair("to_q", ".a", ".b", 64, 32), model)};
}

std::vector<std::string> pipeline_cases(const std::string& scratch) {
  const std::string folder = scratch + "/pipeline";
  jobs::synth("h3-pipeline-tiny", folder, {.layers = 1, .threads = 1});
  write_bytes(folder + "/tokenizer/vocab.json", "{}");
  const std::string whole = sketch_of(folder);
  const auto part = [&](const std::string& name) {
    const size_t begin = whole.find(cat("file \"", name));
    return whole.substr(begin, whole.find("\nfile ", begin) - begin) + "\n";
  };
  const std::string video = "vae/video_vae.safetensors";
  const std::string audio = "vae/audio_vae.safetensors";
  return {cat(case_of("h3-video-vae", video, R"("frames")", R"("op":"decode","tile_size":256,"tile_overlap":64)"),
              tensor("latents", "F32", {24, 2, 1, 2}), part(video)),
          cat(case_of("h3-video-vae", video, R"("image.latents")", R"("op":"encode")"),
              tensor("image", "U8", {1, 32, 32, 3}), part(video)),
          cat(case_of("h3-audio-vae", audio, R"("waveform","up.0")", R"("op":"decode")"),
              tensor("latents", "F32", {1, 32, 1}), part(audio)),
          cat(case_of("h3-audio-vae", audio, R"("latents","trunk")", R"("op":"encode")"),
              tensor("waveform", "F32", {1, 430}), part(audio)),
          cat(case_of("h3-text", "text_encoders", R"("prompt_embeds","position_ids")", ""),
              tensor("input_ids", "I32", {5}, "7,265,268,266,9"), tensor("image.0", "U8", {32, 32, 3}),
              file("text_encoders/preprocessor_config.json", R"({"min_pixels":1024,"max_pixels":4096})"),
              part("text_encoders/config.json"), part("text_encoders/text_encoder")),
          cat(case_of("h3-pipeline", ".", R"("video_latents")",
                      R"("prompt":"a","width":32,"height":32,"frames":5,"steps":1,"sampler":"euler","decode":false)"),
              tensor("video_noise", "F32", {24, 2, 2, 2}), tensor("audio_noise", "F32", {2, 32, 8}), whole)};
}

}  // namespace

std::vector<std::string> safetensors_seeds(const std::string& scratch) {
  const std::string path = scratch + "/seed.safetensors";
  std::vector<io::NamedTensor> tensors;
  for (const DType dtype : {DType::f64, DType::bf16, DType::e4m3, DType::i32})
    tensors.push_back({cat("blocks.", tensors.size(), ".out"), Tensor::zeros(Shape(tensors.size(), 2), dtype)});
  tensors.push_back({"empty", Tensor::zeros({3, 0, 2}, DType::f16)});
  io::write_safetensors(path, tensors, {{"order", R"(["empty"])"}});
  std::vector<std::string> seeds{read_bytes(path)};
  for (const io::Dialect dialect : {io::Dialect::comfy, io::Dialect::compressed_tensors}) {
    std::filesystem::remove(path);
    seeds.push_back(read_bytes(jobs::synth({dialect, {}, {{"fc", {3, 32}}}}, path, {.threads = 1}).path));
  }
  return seeds;
}

std::vector<std::string> index_seeds(const std::string& scratch) {
  const models::SynthModel model{.config = Json::Object{},
                                 .tensors = {{"layers.0.fc", {2, 32}}, {"layers.1.fc", {2, 32}}}};
  const std::string source = jobs::synth(model, scratch + "/outside", {.threads = 1}).path;
  jobs::convert(io::Checkpoint(source), scratch + "/sharded", {.shard_bytes = 10, .threads = 1});
  const std::string index = R"({"weight_map":{"a":"in/a.safetensors","b":"./b.safetensors"},)"
                            R"("metadata":{"layers.0.fc.weight":"../outside/model.safetensors"}})";
  return {sketch_of(scratch + "/sharded"),
          cat(file("other.safetensors.index.json", index), file("in/a.safetensors"), tensor("a", "F32", {2}),
              file("b.safetensors"), tensor("b", "F16", {2, 2}))};
}

std::vector<std::string> dialect_seeds(const std::string& scratch) {
  using enum io::Dialect;
  const std::string fp8 = fc(".weight", "F8_E4M3", {40, 64}, "56,3,200");
  const std::string fp4 = fc(".weight", "U8", {48, 32}, "18,247");
  std::vector<std::string> seeds{
      sketch(scratch, one_layer(modelopt), "", {.format = Format::dense}),
      sketch(scratch, one_layer(paroquant), "", {.format = Format::mxfp4, .rotated = true}),
      sketch(scratch, llama()),
      sketch(scratch, models::h3::describe_h3(kH3), "model.safetensors"),
      cat(configured(R"("quant_method":"fp8","weight_block_size":[16,32])"), fp8, fc(".scale", "F8_E8M0", {3, 2})),
      cat(configured(R"("quant_method":"fp8")"), fp8, fc(".weight_scale_inv", "F32", {1, 1})),
      cat(configured(R"("quant_method":"mxfp4")"), fc("_blocks", "U8", {3, 40, 2, 16}), fc("_scales", "U8", {3, 40, 2}),
          fc("_bias", "BF16", {3, 40})),
      cat(configured(R"("quant_algo":"NVFP4")"), fc("", "U8", {3, 32, 40}), fc("_weight_scale", "F8_E4M3", {3, 4, 40}),
          fc("_weight_scale_2", "F32", {3}), fc("_input_scale", "F32", {})),
      cat(configured(R"("quant_algo":"NVFP4_AWQ","ignore":["*.fc"])"), fp4, fc(".weight_scale", "F8_E4M3", {48, 4}),
          fc(".weight_scale_2", "F32", {3}), fc(".pre_quant_scale", "BF16", {64}), fc(".input_scale", "F32", {3})),
      cat(configured(R"("quant_method":"compressed-tensors")"), fp8, fc(".weight_scale", "F32", {40, 1}),
          fc(".weight_zero_point", "I8", {40}, "0"), fc(".bias", "F16", {40})),
      cat(marked(R"({"format":"mxfp8","orig_shape":[39,50]})"), fc(".weight", "F8_E4M3", {64, 64}, "0"),
          fc(".weight_scale", "U8", {128, 4})),
      cat(marked(R"({"format":"int8_tensorwise","params":{"convrot":true,"convrot_groupsize":16}})"),
          fc(".weight", "I8", {40, 64}), fc(".weight_scale", "F32", {})),
      cat(marked(R"({"format":"asym_w4a8_int8","group_size":8,"convrot_groupsize":16})"), fc(".weight", "I8", {40, 32}),
          fc(".weight_s_rel", "F8_E4M3", {40, 8}), fc(".weight_s_channel", "F32", {40}),
          fc(".weight_codebook", "F32", {16})),
      cat(marked(R"({"format":"w6a8_int8","convrot_groupsize":64})"), fc(".weight", "I8", {40, 48}),
          fc(".weight_s_rel", "F32", {40, 4}), fc(".weight_s_channel", "F32", {40})),
      cat(marked(R"({"format":"convrot_w4a4","convrot_groupsize":64})"), fc(".weight", "I8", {40, 32}),
          fc(".weight_scale", "F32", {40})),
      cat(file("model.safetensors"), R"(meta "_quantization_metadata" {"layers":{"fc":{"format":"nvfp4"}}})", "\n", fp4,
          fc(".weight_scale", "F8_E4M3", {128, 4}), fc(".weight_scale_2", "F32", {})),
      cat(configured(R"("bits":4,"group_size":32,"mode":"mxfp4")"), fc(".weight", "U32", {48, 8}, "18,247"),
          fc(".scales", "U8", {48, 2}, "127")),
      cat(configured(R"("quant_method":"auto-round","data_type":"mx_fp","bits":4,"extra_config":{"a":{"bits":16}})"),
          fc(".weight_packed", "U8", {48, 32}, "18,247"), fc(".weight_scale", "U8", {48, 2}, "127")),
      cat(file("model.safetensors"), tensor("scaled_fp8", "F8_E4M3", {2}), fp8, fc(".scale_weight", "F32", {}))};
  for (const io::Dialect dialect : {modelopt, compressed_tensors, comfy, quark}) {
    for (const Format format : {Format::nvfp4, Format::mxfp4})
      seeds.push_back(sketch(scratch, one_layer(dialect), "", {.format = format}));
  }
  return seeds;
}

std::vector<std::string> adapter_seeds(const std::string& scratch) {
  jobs::synth(llama(), scratch + "/llama", {.threads = 1});
  jobs::synth(models::h3::describe_h3(kH3), scratch + "/h3/model.safetensors", {.threads = 1});
  const std::string weights = file("adapter_model.safetensors");
  const std::string_view settings = R"({"lora_alpha":8,"use_rslora":true,"alpha_pattern":{"\\d+.(a|mlp).up_proj":4}})";
  const auto peft = [](std::string_view module, int64_t rows, int64_t cols) {
    return pair(module, ".lora_A.weight", ".lora_B.weight", rows, cols);
  };
  return {
      sketch(scratch, models::h3::describe_h3_lora(kH3, 2), "adapter_model.safetensors"),
      cat(file("adapter_config.json", settings), weights, peft("base_model.model.model.layers.0.mlp.up_proj", 64, 32),
          peft("model.layers.0.self_attn.k_proj", 32, 32)),
      cat(weights, "meta \"lora_adapter_metadata\" ", settings, "\n",
          peft("transformer.transformer_blocks.0.attn.to_k", 64, 32)),
      cat(weights, pair("lora_unet_blocks_0_mlp_fc1", ".lora_down.weight", ".lora_up.weight", 192, 32),
          tensor("lora_unet_blocks_0_mlp_fc1.alpha", "F32", {})),
      cat(weights, "meta \"alpha\" 4\n",
          pair("blocks.0.attn.qkv_proj", ".lora_A.default.weight", ".lora_B.default.weight", 192, 32),
          tensor("blocks.0.norm1.diff", "F16", {32}), tensor("blocks.0.mlp.fc2.diff", "F32", {32, 96}),
          tensor("blocks.0.adaln_proj.linear.diff_b", "F64", {576})),
      cat(weights, "meta \"base_schedule\" 1,0.5,0\nmeta \"qkv_layout\" grouped\n",
          tensor("blocks.0.attn.qkv_proj.lokr_w1", "F32", {4, 2}),
          pair("blocks.0.attn.qkv_proj", ".lokr_w2_b", ".lokr_w2_a", 48, 16),
          tensor("blocks.0.attn.to_gate_compress.set_weight", "F32", {64, 32})),
      cat(weights, peft("blocks.0.adaln_proj.linear", 576, 12), file("grid.safetensors"),
          tensor("silu_t_emb_grid", "F32", {5, 12}))};
}

std::vector<std::string> case_seeds(const std::string& scratch) {
  const std::string ids = case_of("lm", "model", R"("logits","layers.0.out")", R"("prefill":[5,3])") +
                          tensor("input_ids", "I32", {9}, "1,19,4");
  std::vector<std::string> seeds{
      ids + sketch(scratch, llama(), "model"),
      ids + sketch(scratch, deepseek(), "model"),
      ids + sketch(scratch, qwen_moe(), "model"),
      ids + sketch(scratch, gpt_oss(), "model", {.format = Format::mxfp4}),
      ids + sketch(scratch, models::qwen::describe_qwen3_5({32, 48, 1, 1, 1, 1, 20}, 1), "model"),
      cat(case_of("linear", "model", R"("weight","y","rotated","act_codes")",
                  R"("layer":["layers.0.fc"],"precision":"w4a8")"),
          tensor("x", "F32", {3, 128}, "1,-2,3"),
          sketch(scratch, one_layer(io::Dialect::paroquant), "model", {.format = Format::mxfp4, .rotated = true})),
      cat(case_of("linear", "model", R"("act_values")", R"("layer":"layers.0.fc","precision":"w4a4")"),
          tensor("x", "BF16", {1, 3, 128}), sketch(scratch, one_layer(io::Dialect::comfy), "model"))};
  for (const std::vector<std::string>& more : {h3_cases(scratch), pipeline_cases(scratch)}) {
    for (const std::string& seed : more) seeds.push_back(seed);
  }
  return seeds;
}

}  // namespace halfbyte::fuzz
