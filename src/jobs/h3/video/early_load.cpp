#include "jobs/h3/video/early_load.h"

#include <utility>

#include "core/error.h"
#include "io/mapped_file.h"
#include "io/tensor_files.h"

namespace halfbyte::jobs {

// An exception stays in the future, which is never asked for it. Without a thread to spare, nothing is loaded early.
EarlyLoad::EarlyLoad(std::function<void(const models::Poll&)> work)
    : done_(std::async(std::launch::async | std::launch::deferred,
                       [this, work = std::move(work)] { work([this] { require(!stops_, "stopped"); }); })) {}

EarlyLoad::~EarlyLoad() { stops_ = true; }

void read_ahead(const io::Checkpoint& checkpoint, std::string_view prefix, const models::Poll& poll) {
  // The system reads no more than its read-ahead window for one request, which may be as small as this.
  constexpr int64_t kWindowBytes = int64_t{128} << 10;
  for (const std::string& name : checkpoint.files().names_under(std::string(prefix))) {
    const Tensor bytes = checkpoint.files().bytes(name, 0, checkpoint.entry(name).bytes);
    for (int64_t first = 0; first < bytes.size(); first += kWindowBytes) {
      poll();
      io::prefetch(bytes.slice_rows(first, std::min(bytes.size(), first + kWindowBytes)));
    }
  }
}

}  // namespace halfbyte::jobs
