// Requests that share a scheduler answer as each does alone, with no cache to begin from and no drafts.
#include "runtime/language/scheduler.h"

#include <map>

#include "jobs/language/generate.h"
#include "models/qwen/family.h"
#include "support/tiny_models.h"

namespace halfbyte::runtime {
namespace {

using Ids = std::vector<int32_t>;

Ids random_ids(int64_t count, uint64_t seed = 0) {
  const Tensor ids = test::random_indices(count, test::kTinyVocabulary, seed);
  return {ids.data<int32_t>(), ids.data<int32_t>() + count};
}

Ids operator+(Ids a, const Ids& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

const std::string& hybrid_model() {
  static const test::ScratchFolder kFolder;
  static const std::string kPath =
      jobs::synth(models::qwen::describe_qwen3_5({64, 64, 2, 1, 1, 2, test::kTinyVocabulary}, 4), kFolder / "model")
          .path;
  return kPath;
}

GenerateSettings sampled(int64_t max_tokens, uint64_t seed = 0) {
  return {.sampling = {.temperature = 0.1, .top_k = 20, .top_p = 0.95, .seed = seed}, .max_tokens = max_tokens};
}

/// A scheduler, and what it has answered so far.
struct Clients {
  Clients(ResidentModel& model, const SchedulerSettings& settings) : model(model), scheduler(model, settings) {}

  int64_t ask(const Ids& prompt, const GenerateSettings& settings) {
    requests.push_back({prompt, settings});
    return scheduler.submit(prompt, settings);
  }

  void step() {
    for (const Event& event : scheduler.step()) {
      EXPECT_TRUE(last[event.request].finish.empty()) << "an event after the last";
      answers[event.request] = answers[event.request] + event.ids;
      last[event.request] = event;
    }
    EXPECT_LE(scheduler.counters().cache_bytes, scheduler.counters().cache_budget_bytes);
  }

  void finish() {
    while (scheduler.has_work()) step();
  }

  Ids alone(int64_t request) {
    jobs::Request plain = requests[request];
    plain.settings.drafts = 0;
    return jobs::Generator(model).generate(plain).ids;
  }

  void expect_answers_as_alone() {
    for (int64_t request = 0; request < std::ssize(requests); ++request)
      EXPECT_EQ(answers[request], alone(request)) << request;
  }

  ResidentModel& model;
  Scheduler scheduler;
  std::vector<jobs::Request> requests;
  std::map<int64_t, Ids> answers;
  std::map<int64_t, Event> last;
};

class Scheduling : public test::BackendTest {
 protected:
  static void on_both_models(const std::function<void(ResidentModel&, bool is_hybrid)>& body,
                             const char* dtype = "f32") {
    for (const bool is_hybrid : {false, true}) {
      SCOPED_TRACE(is_hybrid ? "hybrid" : "attention");
      LoadOptions options = test::load_options(GetParam(), 1);
      options.dtype = dtype;
      options.precision = "w4a16";
      ResidentModel model(io::Checkpoint(is_hybrid ? hybrid_model() : test::tiny_models().language), options);
      body(model, is_hybrid);
    }
  }
};

TEST_P(Scheduling, RequestsJoinAndLeaveARunningBatch) {
  on_both_models([](ResidentModel& model, bool /*is_hybrid*/) {
    for (const bool looks_ahead : {false, true}) {
      Clients clients(model, {.sequences = 3,
                              .serves_chats = true,
                              .uses_draft_head = true,
                              .most_stall_seconds = 1e-9,
                              .looks_ahead = looks_ahead});
      for (int64_t i = 0; i < 7; ++i) {
        clients.ask(random_ids(1 + i * i * 2, i),
                    i % 2 == 0 ? sampled(14 - i, i) : GenerateSettings{.max_tokens = 3 + i});
        for (int64_t step = 0; step < i % 3; ++step) clients.step();
      }
      clients.finish();
      clients.expect_answers_as_alone();
      EXPECT_EQ(clients.scheduler.counters().running, 0);
    }
  });
}

TEST_P(Scheduling, ALongPromptLetsOthersDecodeAndAShortOneGoFirst) {
  on_both_models([&](ResidentModel& model, bool is_hybrid) {
    if (is_hybrid) return;
    Clients clients(model, {.sequences = 3, .most_stall_seconds = 1e-9});
    const int64_t stream = clients.ask({1}, {.max_tokens = 9000, .drafts = 0});
    clients.step();
    const int64_t long_one = clients.ask(random_ids(device().is_gpu() ? 4800 : 330), {.max_tokens = 1});
    const int64_t short_one = clients.ask({2, 3}, {.max_tokens = 1});
    while (clients.answers[long_one].empty()) clients.step();
    EXPECT_GE(clients.answers[stream].size(), 15) << "a token after each chunk of 16";
    EXPECT_EQ(clients.answers[short_one], clients.alone(short_one));
    EXPECT_EQ(clients.answers[long_one], clients.alone(long_one));
  });
}

TEST_P(Scheduling, ASharedBeginningRunsOnce) {
  on_both_models([](ResidentModel& model, bool /*is_hybrid*/) {
    const Ids system = random_ids(60, 99);
    Clients clients(model, {.sequences = 3, .serves_chats = true});
    for (int32_t i = 0; i < 5; ++i) clients.ask(system + Ids{i} + random_ids(20, i), sampled(4, i));
    clients.finish();
    clients.ask(system + Ids{9}, sampled(4));
    clients.finish();
    for (int64_t i = 0; i < 6; ++i) EXPECT_EQ(clients.last[i].reused_tokens, i == 0 ? 0 : 60) << i;
    EXPECT_EQ(clients.scheduler.counters().prompt_tokens, 60 + 5 * 21 + 1);
    clients.expect_answers_as_alone();
  });
}

TEST_P(Scheduling, ChatsThatTakeTurnsRunOnlyTheirLatestTurn) {
  on_both_models([](ResidentModel& model, bool is_hybrid) {
    Clients clients(model, {.sequences = 2, .serves_chats = true});
    std::array chats{random_ids(40, 1), random_ids(40, 2)};
    for (int64_t turn = 0; turn < 8; ++turn) {
      Ids& chat = chats[turn % 2];
      const int64_t request = clients.ask(chat + Ids{1, 2, 3}, sampled(3));
      clients.finish();
      // The template drops the three tokens that opened the answer. A snapshot stands 16 before the prompt's end.
      const int64_t earlier = std::ssize(chat) - 20;
      EXPECT_EQ(clients.last[request].reused_tokens, turn < 2 ? 0 : is_hybrid ? earlier + 3 - 16 : earlier) << turn;
      chat = chat + Ids{4} + random_ids(19, turn);
    }
    clients.expect_answers_as_alone();
  });
}

TEST_P(Scheduling, ChatsThatShareALongBeginningKeepTheirOwnTurns) {
  on_both_models([](ResidentModel& model, bool is_hybrid) {
    Clients clients(model, {.sequences = 3, .serves_chats = true});
    std::vector<Ids> chats;
    for (int32_t i = 0; i < 3; ++i) chats.push_back(random_ids(100, 99) + Ids{i} + random_ids(39, i));
    for (const Ids& turn : {Ids{}, random_ids(20)}) {
      for (const Ids& chat : chats) {
        const int64_t request = clients.ask(chat + turn + Ids{1, 2, 3}, sampled(3));
        clients.finish();
        if (turn.empty()) continue;
        EXPECT_EQ(clients.last[request].reused_tokens, is_hybrid ? 143 - 16 : 140) << request;
      }
    }
    EXPECT_EQ(clients.scheduler.counters().cached_tokens, 3 * (163 + 2)) << "no earlier turn is kept beside its next";
    clients.expect_answers_as_alone();
  });
}

TEST_P(Scheduling, UnderATightBudgetRequestsWaitOrYieldAndNoneIsLost) {
  on_both_models([](ResidentModel& model, bool /*is_hybrid*/) {
    const int64_t most = 6 * nn::kCacheGranule;
    SchedulerSettings settings{
        3, model.model().make_cache(3)->bytes_for(model.ctx(), std::vector(1, nn::Extent{0, most}))};
    while (Scheduler(model, settings).max_context() < most) settings.cache_bytes += 200'000;  // for snapshots
    Clients clients(model, settings);
    ASSERT_EQ(clients.scheduler.max_context(), most);
    EXPECT_TRUE(test::fails_with([&] { clients.scheduler.submit(Ids(most + 1), {}); }, {"budget"}));
    // Each fits alone. Two begin together, and then outgrow their room.
    for (int64_t i = 0; i < 3; ++i) clients.ask(random_ids(5, i), sampled(i < 2 ? 790 : 5, i));
    clients.finish();
    clients.expect_answers_as_alone();
    EXPECT_GE(clients.scheduler.counters().preemptions, 1);
    const int64_t last = clients.ask(random_ids(most - 1, 9), {});
    clients.finish();
    EXPECT_EQ(clients.last[last].finish, "context");
    EXPECT_EQ(clients.answers[last].size(), 2);
    EXPECT_GE(clients.scheduler.counters().evictions, 1);
  });
}

TEST_P(Scheduling, ABadOrCancelledRequestHarmsNoOther) {
  on_both_models([](ResidentModel& model, bool /*is_hybrid*/) {
    Clients clients(model, {.sequences = 3, .looks_ahead = true});
    GenerateSettings runs_dry{.rules = {.no_repeat_ngram_size = 1}};
    for (int32_t id = 4; id < test::kTinyVocabulary; ++id) runs_dry.penalties.logit_bias.emplace_back(id, -INFINITY);
    const int64_t good = clients.ask({5, 6}, sampled(12)), bad = clients.ask({7}, runs_dry);
    const int64_t left = clients.ask({8}, {}), waiting = clients.ask({9}, {}), late = clients.ask({3}, sampled(5));
    clients.scheduler.cancel(waiting);
    while (clients.answers[left].size() < 2) clients.step();
    clients.scheduler.cancel(left);
    clients.scheduler.cancel(1234);
    clients.finish();
    EXPECT_EQ(clients.answers[left].size(), 2);
    EXPECT_TRUE(clients.answers[waiting].empty());
    EXPECT_EQ(clients.answers[bad].size(), 4);
    EXPECT_EQ(clients.last[bad].finish, "error");
    EXPECT_TRUE(test::fails_with([&] { std::rethrow_exception(clients.last[bad].error); }, {"no token"}));
    for (const int64_t request : {good, late}) EXPECT_EQ(clients.answers[request], clients.alone(request));
  });
}

TEST_P(Scheduling, GraphsAndMemoryStopGrowingUnderASteadyLoad) {
  on_both_models([](ResidentModel& model, bool /*is_hybrid*/) {
    Clients clients(model, {.sequences = 3, .serves_chats = true});
    std::vector<Counters> after;
    for (uint64_t round = 0; round < 8; ++round) {
      for (int64_t i = 0; i < 4; ++i)
        clients.ask(random_ids(18, 4 * round + i), {.max_tokens = 2 + 2 * i, .drafts = 0});
      clients.finish();
      after.push_back(clients.scheduler.counters());
    }
    EXPECT_GT(after[3].recorded_graphs, 0);
    EXPECT_EQ(after[7].recorded_graphs, after[3].recorded_graphs);
    EXPECT_EQ(after[7].cache_bytes, after[3].cache_bytes);
  });
}

// With three tokens to choose from, a random head and a lookup are each right often, and wrong often.
TEST_P(Scheduling, DraftsChangeNoToken) {
  const auto body = [](ResidentModel& model, bool /*is_hybrid*/) {
    for (const auto& [drafts, uses_head] : {std::pair{1, true}, {3, true}, {7, false}, {2, false}}) {
      Clients clients(model, {.uses_draft_head = uses_head});
      for (const double temperature : {0.0, 1.0}) {
        clients.ask(random_ids(9), {.sampling = {.temperature = temperature, .top_p = 0.9},
                                    .penalties = {.frequency = 0.05, .logit_bias = {{3, 30}, {4, 30}, {5, 30}}},
                                    .max_tokens = 40,
                                    .rules = {.forced_eos_token_id = {9}},
                                    .drafts = drafts});
      }
      clients.finish();
      clients.expect_answers_as_alone();
      const Counters counters = clients.scheduler.counters();
      EXPECT_GT(counters.accepted_drafts, 0) << drafts;
      EXPECT_LT(counters.accepted_drafts, counters.drafted_tokens) << drafts;
    }
  };
  on_both_models(body);
  if (options().kernels != KernelSet::generic) on_both_models(body, "bf16");
}

HB_TEST_ON_EVERY_BACKEND(Scheduling);

}  // namespace
}  // namespace halfbyte::runtime
