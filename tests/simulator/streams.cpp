// libcudart: streams, events and graphs. A stream is a thread with a queue of kernels.
// Quoted titles are sections of the CUDA Runtime API reference or the Programming Guide.
#include <cuda.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "machine.h"
#include "simulator.h"

using namespace simulator;
using namespace std::chrono;
using Lock = std::unique_lock<std::mutex>;

// A graph replays its kernels one by one, in the order of their capture.
struct CUgraph_st {
  std::vector<Kernel> kernels;
  std::vector<std::shared_ptr<void>> objects;
};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUgraphExec_st {
  std::shared_ptr<CUgraph_st> graph;
};

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  cudaGraph_t graph = new CUgraph_st;
  cudaGraphNode_t last_node = nullptr;  // all that the next kernel depends on, as a number
  bool is_invalid = false, has_ended = false;
};

struct CUstream_st {
  int device, priority;
  bool is_blocking;
  std::deque<Kernel> queue;
  uint64_t launched = 0;
  std::atomic<uint64_t> finished = 0;
  std::atomic<int> waiting_for_room = 0;
  std::condition_variable has_work, has_finished;
  std::shared_ptr<Capture> capture;
};

// All that a stream had been given at some moment.
struct Mark {
  cudaStream_t stream = nullptr;
  uint64_t count = 0;
  bool is_reached() const { return !stream || stream->finished >= count; }
};

struct CUevent_st {
  unsigned flags;
  int device;
  Mark mark;
  std::shared_ptr<steady_clock::time_point> time;
  std::shared_ptr<Capture> capture;
};

namespace {
// NVIDIA does not document the depth. Its forums, and torch's profiles, show about a thousand.
constexpr uint64_t QUEUE_DEPTH = 1024;

std::mutex mutex;  // guards all streams, events and captures
auto& streams = *new std::vector<cudaStream_t>;
auto& captures = *new std::set<std::shared_ptr<Capture>>;
cudaStream_t default_streams[machine::MOST_CARDS];
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::atomic<int> running_kernels;

cudaStream_t new_stream(bool is_blocking, int priority) {
  return streams.emplace_back(new CUstream_st{current_device(), priority, is_blocking});
}

cudaStream_t resolve(cudaStream_t stream) {
  if (stream == cudaStreamPerThread) unsupported("cudaStreamPerThread");
  if (stream && stream != cudaStreamLegacy) return stream;
  cudaStream_t& legacy = default_streams[current_device()];
  return legacy ?: legacy = new_stream(true, 0);
}

Mark end_of(cudaStream_t stream) { return {stream, stream->launched}; }

void sleep_until(Mark mark) {
  Lock lock(mutex);
  while (!mark.is_reached()) mark.stream->has_finished.wait(lock);
}

// "Device Management", cudaSetDeviceFlags: by default a waiting host spins or yields, and so
// uses a whole core.
cudaError_t spin_until(Mark mark) {
  while (!mark.is_reached() && !sticky_error()) sched_yield();
  return noted(sticky_error());
}

// A process does not wait for its queues at exit, but no kernel may outlive torch's libraries.
void stop_kernels() {
  if (cuInit(0)) return;  // a forked child has no such threads
  fail(cudaErrorCudartUnloading);
  while (running_kernels) std::this_thread::sleep_for(1ms);
}

void serve(cudaStream_t stream) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "simulated GPU");
  for (Lock lock(mutex);; stream->has_finished.notify_all()) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    Kernel kernel = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    running_kernels++;
    if (!sticky_error()) kernel();
    if (sticky_error()) new Kernel(std::move(kernel));  // at exit, nothing may be freed any more
    kernel = nullptr;
    running_kernels--;
    lock.lock();
    stream->finished++;
  }
}

void push(cudaStream_t stream, Kernel kernel) {
  if (!stream->launched++) std::thread(serve, stream).detach();
  stream->queue.push_back(std::move(kernel));
  stream->has_work.notify_one();
}

void push_wait(cudaStream_t stream, Mark mark) {
  if (mark.stream != stream && !mark.is_reached()) push(stream, [=] { sleep_until(mark); });
}

// "Stream synchronization behavior": the legacy default stream and all blocking streams wait for
// each other. Non-blocking streams, which torch's are, do not.
void order_with_default_stream(cudaStream_t stream) {
  if (!stream->is_blocking) return;
  cudaStream_t legacy = default_streams[stream->device];
  for (cudaStream_t other : streams)
    if (other->device == stream->device && other->is_blocking && (stream == legacy || other == legacy))
      push_wait(stream, end_of(other));
}

// "Prohibited and Unhandled Operations" and "Invalidation" in stream capture.
cudaError_t invalidate(Capture& capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.is_invalid = true;
  return noted(error);
}

cudaError_t mark_of(cudaStream_t stream, Mark* mark) {
  TRY(enter());
  Lock lock(mutex);
  stream = resolve(stream);
  if (stream->capture) return invalidate(*stream->capture);
  order_with_default_stream(stream);
  *mark = end_of(stream);
  return cudaSuccess;
}

// torch's CUDAEvent.h: an event can be asked from any device. Only asking for the time between two
// makes a context on the current one.
cudaError_t mark_of(cudaEvent_t event, Mark* mark) {
  TRY(pass_lock(event->device) ?: unsafe_in_capture());
  Lock lock(mutex);
  if (event->capture) return invalidate(*event->capture, cudaErrorCapturedEvent);
  *mark = event->mark;
  return cudaSuccess;
}

// The kernels behind a failed one are skipped, and must not look as if they had run.
cudaError_t query(Mark mark) { return mark.is_reached() ? noted(sticky_error()) : cudaErrorNotReady; }
}  // namespace

cudaError_t simulator::launch(cudaStream_t stream, Kernel kernel) {
  TRY(enter());
  [[maybe_unused]] static int once = atexit(stop_kernels);
  Lock lock(mutex);
  stream = resolve(stream);
  if (stream->capture) {
    if (stream->capture->is_invalid) return noted(cudaErrorStreamCaptureInvalidated);
    stream->capture->graph->kernels.push_back(std::move(kernel));
    stream->capture->last_node = (cudaGraphNode_t)stream->capture->graph->kernels.size();
    return cudaSuccess;
  }
  while (stream->launched - stream->finished >= QUEUE_DEPTH) {
    Mark room{stream, stream->launched - QUEUE_DEPTH + 1};
    lock.unlock();
    stream->waiting_for_room++;
    cudaError_t error = spin_until(room);
    stream->waiting_for_room--;
    TRY(error);
    lock.lock();
  }
  order_with_default_stream(stream);
  push(stream, std::move(kernel));
  return cudaSuccess;
}

// "Stream Management", cudaThreadExchangeStreamCaptureMode.
cudaError_t simulator::unsafe_in_capture() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  Lock lock(mutex);
  for (auto& capture : captures) {
    bool is_own = capture->thread == std::this_thread::get_id();
    if (is_own ? capture->mode != cudaStreamCaptureModeRelaxed
               : capture->mode == cudaStreamCaptureModeGlobal && capture_mode == capture->mode)
      return invalidate(*capture);
  }
  return cudaSuccess;
}

cudaError_t simulator::wait_for_device() {
  std::vector<Mark> marks;
  {
    Lock lock(mutex);
    for (cudaStream_t stream : streams)
      if (stream->device == current_device()) marks.push_back(end_of(stream));
  }
  for (Mark mark : marks) TRY(spin_until(mark));
  return cudaSuccess;
}

extern "C" {
cudaError_t cudaDeviceSynchronize() {
  TRY(enter());
  {
    Lock lock(mutex);
    for (cudaStream_t stream : streams)
      if (stream->capture && stream->device == current_device()) return invalidate(*stream->capture);
  }
  return wait_for_device();
}

// ---- Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  TRY(enter());
  Lock lock(mutex);
  *stream = new_stream(!(flags & cudaStreamNonBlocking), priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

// Its work goes on, and events may still point at it.
cudaError_t cudaStreamDestroy(cudaStream_t) { return enter(); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  TRY(enter());
  Lock lock(mutex);
  return *priority = resolve(stream)->priority, cudaSuccess;
}

// Seen on an H100 with driver 580: it blocks while another thread waits for room in the queue.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Mark mark;
  TRY(mark_of(stream, &mark));
  while (mark.stream && mark.stream->waiting_for_room) std::this_thread::sleep_for(1ms);
  return query(mark);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Mark mark;
  return mark_of(stream, &mark) ?: unsafe_in_capture() ?: spin_until(mark);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return launch(stream, [=] { function(data); });
}

// "Cross-stream Dependencies and Events": waiting for a captured event joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  TRY(enter());
  Lock lock(mutex);
  stream = resolve(stream);
  if (event->capture && !event->capture->has_ended) {
    if (stream == default_streams[stream->device])
      return invalidate(*event->capture, cudaErrorStreamCaptureImplicit);
    stream->capture = event->capture;
  } else if (!stream->capture) {
    push_wait(stream, event->mark);
  }
  return cudaSuccess;
}

// ---- Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  TRY(enter());
  return *event = new CUevent_st{flags, current_device()}, cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  TRY(enter());
  return delete event, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto time = std::make_shared<steady_clock::time_point>();
  TRY(event->flags & cudaEventDisableTiming ? enter() : launch(stream, [=] { *time = steady_clock::now(); }));
  Lock lock(mutex);
  stream = resolve(stream);
  order_with_default_stream(stream);
  *event = {event->flags, event->device, stream->capture ? Mark() : end_of(stream), time, stream->capture};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags) unsupported("external events in graphs");
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Mark mark;
  return mark_of(event, &mark) ?: query(mark);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Mark mark;
  TRY(mark_of(event, &mark));
  if (event->flags & cudaEventBlockingSync) sleep_until(mark);
  return spin_until(mark);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  TRY(enter() ?: cudaEventQuery(start) ?: cudaEventQuery(end));
  if (!start->time || !end->time) return noted(cudaErrorInvalidResourceHandle);
  *milliseconds = duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

// ---- Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  TRY(enter());
  static unsigned long long count;
  Lock lock(mutex);
  stream = resolve(stream);
  if (stream == default_streams[stream->device]) return noted(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return noted(cudaErrorIllegalState);
  captures.insert(stream->capture = std::make_shared<Capture>(++count, mode));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  TRY(enter());
  Lock lock(mutex);
  auto capture = resolve(stream)->capture;
  if (!capture) return noted(cudaErrorIllegalState);
  for (cudaStream_t joined : streams)
    if (joined->capture == capture) joined->capture = nullptr;
  captures.erase(capture);
  capture->has_ended = true;
  if (capture->is_invalid) delete std::exchange(capture->graph, nullptr);
  *graph = capture->graph;
  return noted(*graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** edges,
#endif
                                     size_t* count) {
  TRY(enter());
  Lock lock(mutex);
  auto capture = resolve(stream)->capture;
  *status = !capture              ? cudaStreamCaptureStatusNone
            : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture->graph;
  if (capture && dependencies) *dependencies = &capture->last_node;
#if CUDART_VERSION >= 13000
  if (capture && edges) *edges = nullptr;
#endif
  if (capture && count) *count = !capture->graph->kernels.empty();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) unsupported("the nodes of a graph");
  return *count = graph->kernels.size(), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return enter();
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return launch(stream, [graph = executable->graph] {
    for (const Kernel& kernel : graph->kernels)
      if (!sticky_error()) kernel();
  });
}

// "CUDA User Objects": one is destroyed with the last graph, or launch of a graph, that holds it.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* object, cudaHostFn_t destroy, unsigned, unsigned) {
  return *made = new CUuserObject_st{{object, destroy}}, cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned, unsigned flags) {
  graph->objects.push_back(object->object);
  if (flags & cudaGraphUserObjectMove) delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }
}
