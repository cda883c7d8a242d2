// libnccl. The ranks of a communicator meet in a shared file. A call connects on the host if it
// has to, and then queues a kernel, which waits for its peers on the stream.
// Comments name files and functions of NCCL's source, and sections of its user guide.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <climits>
#include <cstring>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "machine.h"
#include "simulator.h"

using namespace simulator;
using namespace std::chrono_literals;

namespace nccl {
// nccl.h
enum Result { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS };
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum Reduction { SUM, PRODUCT, MAX, MIN, AVERAGE };
constexpr size_t SIZE_OF[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
struct UniqueId { char name[128]; };
struct Config { size_t size; unsigned magic, version; int blocking; };

enum Kind { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SEND, RECEIVE };
constexpr int RANKS = machine::MOST_CARDS;
constexpr size_t CHUNK = 1 << 18;

// What the ranks of a collective must agree on.
struct Signature {
  Kind kind;
  size_t count;
  Type type;
  int root;  // or the peer
  bool operator==(const Signature&) const = default;
};

struct Operation : Signature {
  const void* input;
  void* output;
  Reduction reduction = SUM;
  size_t bytes() const { return count * SIZE_OF[type]; }
};

struct Shared {
  std::atomic<uint32_t> changes, joined;
  struct Rank {
    size_t place;  // its host and card
    std::atomic<bool> is_connected;
    std::atomic<uint64_t> steps, splits;
    struct { int color, key; } split[2];
    struct { Signature signature; alignas(8) char bytes[CHUNK]; } step[2];  // in turns
  } ranks[RANKS];
  struct Pipe {
    std::atomic<bool> has_sender, has_receiver, is_full;
    size_t total;
    char bytes[CHUNK];
  } pipes[RANKS][RANKS];
};

struct Communicator {
  std::string name;
  int rank, size, device;
  bool is_blocking;
  Shared* shared;
  std::atomic<Result> state;
  std::atomic<bool> is_aborted, is_broken, is_freed;
  std::atomic<int> calls, background_calls;  // the second are those in NCCL's own threads
  cudaEvent_t last_kernel;
  std::mutex running;
  std::shared_ptr<int> in_use = std::make_shared<int>();  // kernels and graphs hold copies

  Shared::Rank& own() { return shared->ranks[rank]; }

  Shared::Pipe& pipe(const Operation& op) {
    return op.kind == SEND ? shared->pipes[rank][op.root] : shared->pipes[op.root][rank];
  }

  void announce() {
    shared->changes++;
    syscall(SYS_futex, &shared->changes, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Only an abort ends a wait: prims_simple.h, checkAbort. Within one host nothing watches a peer,
  // so its death goes unnoticed.
  bool wait(const std::function<bool()>& is_ready) {
    for (timespec moment{0, 50'000'000}; !is_aborted && !sticky_error();) {
      uint32_t seen = shared->changes;
      if (!is_broken && is_ready()) return true;
      syscall(SYS_futex, &shared->changes, FUTEX_WAIT, seen, &moment, nullptr, 0);
    }
    return false;
  }

  bool wait_for_all(const std::function<bool(Shared::Rank&)>& is_ready) {
    announce();
    return wait([&] { return std::all_of(shared->ranks, shared->ranks + size, is_ready); });
  }
};

std::mutex mutex;
auto& communicators = *new std::vector<Communicator*>;
char last_error[200];

Result warn(Result result, const std::string& message) {
  snprintf(last_error, sizeof last_error, "%s", message.c_str());
  if (getenv("NCCL_DEBUG")) dprintf(STDOUT_FILENO, "NCCL WARN %s\n", last_error);
  return result;
}

Result from_cuda(cudaError_t error) {
  return error ? warn(CUDA_ERROR, std::string("Cuda failure '") + cudaGetErrorString(error) + "'") : SUCCESS;
}

Result gave_up() { return from_cuda(sticky_error()) ?: INTERNAL_ERROR; }

// "Fault Tolerance": no thread may be in a call while another aborts. init.cc, commFree: the memory
// is poisoned and freed, so NCCL would crash or go wrong.
[[noreturn]] void crash(const char* why) {
  dprintf(STDERR_FILENO, "NCCL crashed: %s\n", why);
  std::abort();
}

Communicator* alive(Communicator* comm) {
  if (comm && comm->is_freed) crash("a communicator was used after it was freed");
  return comm;
}

// ---- Kernels

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    auto all = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Stored, class Number = Stored>
void reduce_as(Reduction how, const std::vector<char*>& parts, char* output, size_t bytes) {
  char* const* part = parts.data();
  for (size_t i = 0, ranks = parts.size(); i < bytes / sizeof(Stored); i++) {
    Number total = ((Stored*)part[0])[i];
    for (size_t rank = 1; rank < ranks; rank++) {
      Number next = ((Stored*)part[rank])[i];
      total = how == PRODUCT ? total * next
              : how == MAX   ? std::max(total, next)
              : how == MIN   ? std::min(total, next)
                             : total + next;
    }
    ((Stored*)output)[i] = how == AVERAGE ? total / Number(ranks) : total;
  }
}

constexpr decltype(&reduce_as<float>) REDUCE_AS[] = {
    reduce_as<int8_t>,  reduce_as<uint8_t>,         reduce_as<int32_t>, reduce_as<uint32_t>, reduce_as<int64_t>,
    reduce_as<uint64_t>, reduce_as<_Float16, float>, reduce_as<float>,   reduce_as<double>,   reduce_as<BFloat16, float>};

// Every rank shows a chunk, and gets all the chunks. Ranks that disagree hang, which is one of the
// outcomes that "Collective Operations" names. Empty after an abort.
std::vector<char*> exchange(Communicator& comm, const Signature& signature, const char* input, size_t bytes) {
  uint64_t step = comm.own().steps;
  comm.own().step[step % 2].signature = signature;
  if (input) memcpy(comm.own().step[step % 2].bytes, input, bytes);
  comm.own().steps++;
  std::vector<char*> parts;
  if (comm.wait_for_all([&](auto& peer) { return peer.steps > step && peer.step[step % 2].signature == signature; }))
    for (int rank = 0; rank < comm.size; rank++) parts.push_back(comm.shared->ranks[rank].step[step % 2].bytes);
  return parts;
}

// prims_ll.h, readLL: after an abort a kernel stops waiting, and goes on with whatever it has read.
void run_collective(Communicator& comm, const Operation& op) {
  char *input = bytes_at(op.input), *output = bytes_at(op.output);
  for (int share = 0; share < (op.kind == REDUCE_SCATTER ? comm.size : 1); share++)
    for (size_t at = 0; at < op.bytes(); at += CHUNK) {
      size_t bytes = std::min(CHUNK, op.bytes() - at);
      bool gives = op.kind != BROADCAST || op.root == comm.rank;
      std::vector<char*> parts;
      if (!comm.is_aborted) parts = exchange(comm, op, gives ? input + share * op.bytes() + at : nullptr, bytes);
      if (parts.empty()) {
        bool receives = op.kind == BROADCAST ? !gives : op.kind != REDUCE || op.root == comm.rank;
        if (receives) memset(output + at, 0x3f, op.bytes() - at);
        return;
      }
      if (op.kind == BROADCAST)
        memcpy(output + at, parts[op.root], bytes);
      else if (op.kind == ALL_GATHER)
        for (int rank = 0; rank < comm.size; rank++) memcpy(output + rank * op.bytes() + at, parts[rank], bytes);
      else if (op.kind == ALL_REDUCE || comm.rank == (op.kind == REDUCE ? op.root : share))
        REDUCE_AS[op.type](op.reduction, parts, output + at, bytes);
    }
}

// "Point-to-point communication": a send blocks the stream until it is received, and those of one
// group all go on at once, in order for each pair.
void run_transfers(Communicator& comm, const std::vector<Operation>& ops) {
  std::vector<size_t> moved(ops.size());
  auto advance = [&](const Operation& op, size_t& at) {
    Shared::Pipe& pipe = comm.pipe(op);
    size_t bytes = std::min(CHUNK, op.bytes() - at);
    if (bytes && op.kind == SEND && !pipe.is_full) {
      memcpy(pipe.bytes, bytes_at(op.input) + at, bytes);
      pipe.total = op.bytes();
    } else if (bytes && op.kind == RECEIVE && pipe.is_full && pipe.total == op.bytes()) {
      memcpy(bytes_at(op.output) + at, pipe.bytes, bytes);
    } else {
      return;
    }
    at += bytes;
    pipe.is_full = op.kind == SEND;
    comm.announce();
  };
  comm.wait([&] {
    std::vector<Shared::Pipe*> sending, receiving;
    for (size_t i = 0; i < ops.size(); i++) {
      auto& busy = ops[i].kind == SEND ? sending : receiving;
      Shared::Pipe* pipe = &comm.pipe(ops[i]);
      if (!std::ranges::count(busy, pipe)) advance(ops[i], moved[i]);
      if (moved[i] < ops[i].bytes()) busy.push_back(pipe);
    }
    auto is_unread = [&](auto& op) { return op.kind == SEND && comm.pipe(op).is_full; };
    return sending.empty() && receiving.empty() && std::ranges::none_of(ops, is_unread);
  });
}

// "GPU-to-GPU communication" in "Troubleshooting": where PCI peer-to-peer is broken, ranks connect,
// and then their kernels wait for ever.
bool loses_data(Communicator& comm) {
  return comm.size > 1 && machine::setting("SIMULATED_BROKEN_P2P", 0) && !machine::setting("NCCL_P2P_DISABLE", 0);
}

// ---- The host's side

// group.cc, ncclCollPreconnectFunc and ncclP2PPreconnectFunc: the first collective, and the first
// transfer from one rank to another, exchange addresses with the peers before any launch.
bool connect(Communicator& comm, const std::vector<Operation>& collectives, const std::vector<Operation>& transfers) {
  for (auto& op : transfers) (op.kind == SEND ? comm.pipe(op).has_sender : comm.pipe(op).has_receiver) = true;
  if (!collectives.empty()) comm.own().is_connected = true;
  auto is_connected = [&] {
    auto is_open = [&](auto& op) { return comm.pipe(op).has_sender && comm.pipe(op).has_receiver; };
    auto has_come = [&](auto& peer) { return collectives.empty() || peer.is_connected; };
    return std::ranges::all_of(transfers, is_open) && std::all_of(comm.shared->ranks, comm.shared->ranks + comm.size, has_come);
  };
  comm.announce();
  return is_connected() || comm.wait(is_connected);
}

// enqueue.cc, ncclLaunchPrepare: the kernels of one communicator run in order, on whatever streams.
Result enqueue(Communicator& comm, const std::vector<Operation>& ops, cudaStream_t stream) {
  std::vector<Operation> collectives, transfers;
  for (auto& op : ops) (op.kind < SEND ? collectives : transfers).push_back(op);
  if (!connect(comm, collectives, transfers)) return gave_up();
  auto kernel = [=, &comm, in_use = comm.in_use] {
    std::lock_guard one_at_a_time(comm.running);
    if (loses_data(comm) && !comm.wait([] { return false; })) return;
    for (auto& op : collectives) run_collective(comm, op);
    if (!transfers.empty()) run_transfers(comm, transfers);
  };
  cudaStreamCaptureStatus capturing;
  TRY(from_cuda(cudaStreamIsCapturing(stream, &capturing)));
  if (capturing) return from_cuda(launch(stream, kernel));
  return from_cuda(cudaStreamWaitEvent(stream, comm.last_kernel) ?: launch(stream, kernel)
                   ?: cudaEventRecord(comm.last_kernel, stream));
}

// init.cc, initTransportsRank: all ranks meet, and no two may have the same card of the same host.
Result join(Communicator& comm) {
  if (comm.size > RANKS) unsupported("communicators of more than 8 ranks");
  TRY(from_cuda(load("NCCL's kernels")));  // enqueue.cc, ncclInitKernelsForDevice
  TRY(from_cuda(cudaEventCreateWithFlags(&comm.last_kernel, cudaEventDisableTiming)));
  auto path = machine::file(comm.name);
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared))) return warn(SYSTEM_ERROR, path.string() + ": " + strerror(errno));
  mmap(comm.shared, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
  close(file);
  comm.own().place = std::hash<std::string>()(machine::uuid(card_of(comm.device)) + (getenv("NCCL_HOSTID") ?: ""));
  comm.shared->joined++;
  bool have_met = comm.wait_for_all([&](auto&) { return int(comm.shared->joined) >= comm.size; });
  unlink(path.c_str());
  if (!have_met) return gave_up();
  for (int peer = 0; peer < comm.size; peer++)
    if (peer != comm.rank && comm.shared->ranks[peer].place == comm.own().place)
      return warn(INVALID_USAGE, "Duplicate GPU detected : rank " + std::to_string(comm.rank) + " and rank " +
                                     std::to_string(peer) + " both on CUDA device " + machine::bus_id(card_of(comm.device)));
  if (!machine::setting("NCCL_RUNTIME_CONNECT", 1)) comm.own().is_connected = true;
  return SUCCESS;
}

// init.cc, commGetSplitInfo: every rank of the parent takes part, even one that joins no child.
Result split(Communicator& parent, int color, int key, Communicator* child) {
  uint64_t turn = parent.own().splits;
  parent.own().split[turn % 2] = {color, key};
  parent.own().splits++;
  if (!parent.wait_for_all([&](auto& peer) { return peer.splits > turn; })) return gave_up();
  if (!child) return SUCCESS;
  child->name = parent.name + "-" + std::to_string(turn) + "." + std::to_string(color);
  for (int peer = 0; peer < parent.size; peer++)
    if (auto other = parent.shared->ranks[peer].split[turn % 2]; other.color == color)
      child->size++, child->rank += std::pair(other.key, peer) < std::pair(key, parent.rank);
  return join(*child);
}

Shared* private_pages(Shared* instead_of = nullptr) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (instead_of ? MAP_FIXED : 0);
  return (Shared*)mmap(instead_of, sizeof(Shared), PROT_READ | PROT_WRITE, flags, -1, 0);
}

// init.cc, commDestroySync: it waits for its kernels, and until every graph that holds one is gone.
Result flush(Communicator& comm) {
  while (comm.in_use.use_count() > 1 && !sticky_error()) std::this_thread::sleep_for(1ms);
  return SUCCESS;
}

// init.cc, commFree: it calls cudaFree, which waits for the whole device, and so for the kernels
// of every other communicator.
Result reclaim(Communicator& comm) {
  while (comm.background_calls) std::this_thread::sleep_for(1ms);  // ncclCommEnsureReady joins them
  if (comm.calls > 1) crash("a communicator was freed while another thread was in a call on it");
  comm.is_freed = true;
  flush(comm);
  TRY(from_cuda(wait_for_device_holding_lock()));
  private_pages(comm.shared);
  return SUCCESS;
}

Communicator* new_communicator(int device, const Config* config, bool is_blocking) {
  if (config && config->blocking != INT_MIN) is_blocking = config->blocking;
  is_blocking = machine::setting("NCCL_COMM_BLOCKING", is_blocking);
  std::lock_guard lock(mutex);
  return communicators.emplace_back(new Communicator{"", 0, 0, device, is_blocking, private_pages()});
}

// ---- Groups: group.cc. A lone call is a group of one.

struct Job {
  Communicator* comm;
  std::function<Result()> work;  // or else these:
  std::vector<Operation> ops;
  cudaStream_t stream;

  Result run(std::atomic<int>& count) const {
    int before = current_device();
    cudaSetDevice(comm->device);
    Result result = work ? work() : enqueue(*comm, ops, stream);
    if (before != comm->device && comm->is_blocking) cudaSetDevice(before);
    if (!comm->is_blocking) comm->state = result;
    count--;
    return result;
  }
};
thread_local int depth;
thread_local std::vector<Job> jobs;

// "Nonblocking Group Operation": another thread does the work, and the state says when it is done.
Result run_jobs() {
  if (depth) return SUCCESS;
  auto all = std::exchange(jobs, {});
  std::atomic<Result> result = SUCCESS;
  std::vector<std::thread> threads;
  for (const Job& job : all) {
    auto& count = job.comm->is_blocking ? job.comm->calls : job.comm->background_calls;
    count++;
    auto run = [&job, &count, &result] { if (Result failure = job.run(count)) result = failure; };
    if (!job.comm->is_blocking) {
      job.comm->state = result = IN_PROGRESS;
      std::thread([job, &count] { job.run(count); }).detach();
    } else if (all.size() == 1 || !job.work) {
      run();
    } else {
      threads.emplace_back(run);
    }
  }
  for (auto& thread : threads) thread.join();
  return result;
}

Result submit(Communicator* comm, std::function<Result()> work) {
  jobs.push_back({alive(comm), work});
  return run_jobs();
}

// init.cc, ncclCommEnsureReady.
Result submit(Communicator* comm, const Operation& op, cudaStream_t stream) {
  if (!alive(comm) || op.root < 0 || op.root >= comm->size) return warn(INVALID_ARGUMENT, "invalid communicator or root");
  if (comm->is_broken) return REMOTE_ERROR;
  if (comm->state == IN_PROGRESS)
    return warn(INVALID_ARGUMENT, "Attempt to use communicator before the previous operation returned ncclSuccess");
  bool reduces = op.kind == ALL_REDUCE || op.kind == REDUCE || op.kind == REDUCE_SCATTER;
  if (reduces && op.type > BFLOAT16) unsupported("reductions of 8-bit floats");
  auto job = std::ranges::find_if(jobs, [&](auto& job) { return job.comm == comm && !job.work; });
  (job == jobs.end() ? jobs.emplace_back(Job{comm, nullptr, {}, stream}) : *job).ops.push_back(op);
  return run_jobs();
}

extern "C" {
Result ncclGetVersion(int* version) { return *version = NCCL_RELEASE, SUCCESS; }
const char* ncclGetLastError(Communicator*) { return last_error; }

const char* ncclGetErrorString(Result result) {
  const char* texts[] = {"no error", "unhandled cuda error", "unhandled system error", "internal error",
                         "invalid argument", "invalid usage",
                         "remote process exited or there was a network error", "NCCL operation in progress"};
  return texts[result];
}

Result ncclGroupStart() { return depth++, SUCCESS; }

Result ncclGroupEnd() {
  if (!depth) return warn(INVALID_USAGE, "ncclGroupEnd: not in a group call.");
  return depth--, run_jobs();
}

Result ncclGetUniqueId(UniqueId* id) {
  unsigned long number;
  *id = {};
  if (getrandom(&number, sizeof number, 0) < 0) return SYSTEM_ERROR;
  snprintf(id->name, sizeof id->name, "nccl-%016lx", number);
  return SUCCESS;
}

// init.cc, ncclCommInitRankDev: the handle is written before the ranks meet.
Result ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, Config* config) {
  TRY(from_cuda(enter()));
  Communicator* comm = *made = new_communicator(current_device(), config, true);
  comm->name = id.name, comm->rank = rank, comm->size = size;
  return submit(comm, [=] { return join(*comm); });
}

Result ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** made, Config* config) {
  Communicator* child = color < 0 ? nullptr : new_communicator(parent->device, config, parent->is_blocking);
  *made = nullptr;
  return submit(parent, [=] {
    Result result = split(*parent, color, key, child);
    if (!result) *made = child;
    return result;
  });
}

Result ncclCommCount(Communicator* comm, int* size) { return *size = alive(comm)->size, SUCCESS; }
Result ncclCommUserRank(Communicator* comm, int* rank) { return *rank = alive(comm)->rank, SUCCESS; }

Result ncclCommGetAsyncError(Communicator* comm, Result* state) {
  return *state = alive(comm)->is_broken ? REMOTE_ERROR : comm->state.load(), SUCCESS;
}

// Registering a buffer only saves copies.
Result ncclCommRegister(Communicator* comm, void* buffer, size_t, void** handle) { return alive(comm), *handle = buffer, SUCCESS; }
Result ncclCommDeregister(Communicator* comm, void*) { return alive(comm), SUCCESS; }

Result ncclCommFinalize(Communicator* comm) { return submit(comm, [=] { return flush(*comm); }); }

// group.cc, ncclAsyncLaunch: the end of a communicator blocks, even that of a non-blocking one.
Result ncclCommDestroy(Communicator* comm) {
  if (!comm) return SUCCESS;
  comm->is_blocking = true;
  return submit(comm, [=] { return reclaim(*comm); });
}

// init.cc: the flag is set at once. Since 2.22, the freeing waits for the end of a group. Failures
// in clearing up are ignored.
Result ncclCommAbort(Communicator* comm) {
  if (!alive(comm)) return SUCCESS;
  bool is_put_off = depth && NCCL_RELEASE >= 22200;
  if (comm->calls && !is_put_off) crash("a communicator was aborted while another thread was in a call on it");
  comm->is_aborted = comm->is_blocking = true;
  comm->announce();
  Job freeing{comm, [=] { return reclaim(*comm), SUCCESS; }};
  if (is_put_off) return submit(comm, freeing.work);
  comm->calls++;
  return freeing.run(comm->calls);
}

Result ncclAllReduce(const void* input, void* output, size_t count, Type type, Reduction how, Communicator* comm,
                     cudaStream_t stream) {
  return submit(comm, {{ALL_REDUCE, count, type, 0}, input, output, how}, stream);
}

Result ncclReduce(const void* input, void* output, size_t count, Type type, Reduction how, int root,
                  Communicator* comm, cudaStream_t stream) {
  return submit(comm, {{REDUCE, count, type, root}, input, output, how}, stream);
}

Result ncclReduceScatter(const void* input, void* output, size_t count, Type type, Reduction how, Communicator* comm,
                         cudaStream_t stream) {
  return submit(comm, {{REDUCE_SCATTER, count, type, 0}, input, output, how}, stream);
}

Result ncclAllGather(const void* input, void* output, size_t count, Type type, Communicator* comm, cudaStream_t stream) {
  return submit(comm, {{ALL_GATHER, count * SIZE_OF[type], INT8, 0}, input, output}, stream);
}

Result ncclBroadcast(const void* input, void* output, size_t count, Type type, int root, Communicator* comm,
                     cudaStream_t stream) {
  return submit(comm, {{BROADCAST, count * SIZE_OF[type], INT8, root}, input, output}, stream);
}

Result ncclBcast(void* buffer, size_t count, Type type, int root, Communicator* comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

Result ncclSend(const void* input, size_t count, Type type, int peer, Communicator* comm, cudaStream_t stream) {
  return submit(comm, {{SEND, count, type, peer}, input, nullptr}, stream);
}

Result ncclRecv(void* output, size_t count, Type type, int peer, Communicator* comm, cudaStream_t stream) {
  return submit(comm, {{RECEIVE, count, type, peer}, nullptr, output}, stream);
}

// enqueue.cc, taskAppend: these two are made of sends and receives.
Result ncclAlltoAll(const char* input, char* output, size_t count, Type type, Communicator* comm, cudaStream_t stream) {
  Result result = ncclGroupStart();
  for (size_t peer = 0, bytes = count * SIZE_OF[type]; int(peer) < comm->size; peer++)
    result = result ?: ncclSend(input + peer * bytes, count, type, peer, comm, stream)
                    ?: ncclRecv(output + peer * bytes, count, type, peer, comm, stream);
  return ncclGroupEnd() ?: result;
}

Result ncclGather(const char* input, char* output, size_t count, Type type, int root, Communicator* comm,
                  cudaStream_t stream) {
  Result result = ncclGroupStart() ?: ncclSend(input, count, type, root, comm, stream);
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
    result = result ?: ncclRecv(output + peer * count * SIZE_OF[type], count, type, peer, comm, stream);
  return ncclGroupEnd() ?: result;
}

// For faults.py. proxy.cc, ncclProxyProgress: after a network error the proxy thread stores it and
// moves no more data, so the kernels wait until they are aborted.
void simulate_network_error() {
  warn(REMOTE_ERROR, "socketProgress: Connection closed by remote peer");
  std::lock_guard lock(mutex);
  for (Communicator* comm : communicators) comm->is_broken = true;
}
}
}  // namespace nccl
