// A stand-in for the CUDA runtime, loaded ahead of the real one. torch's own allocators, streams
// and events run on top of it. It has two devices, whose memory is host memory, and no kernels.
//
// A stream is a queue whose work runs as late as CUDA allows: only when the host, or another
// stream's work, has to wait for it. A missing wait therefore gives wrong data on every run.

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int DEVICES = 2;

struct Stream {
  std::deque<std::function<void()>> queue;
  long queued = 0, finished = 0;

  void add(std::function<void()> work) {
    queue.push_back(std::move(work));
    queued++;
  }

  void run_until(long count) {
    for (; finished < count; finished++) {
      queue.front()();
      queue.pop_front();
    }
  }

  void run() { run_until(queued); }
};

// A place in a stream's queue.
struct Event {
  Stream* stream = nullptr;
  long count = 0;

  bool reached() const { return !stream || stream->finished >= count; }

  void wait() const {
    if (stream) stream->run_until(count);
  }
};

struct Block {
  size_t size;
  cudaMemoryType type;
};

struct Runtime {
  std::mutex mutex;
  pid_t owner = getpid();
  bool has_context[DEVICES] = {};
  Stream default_streams[DEVICES];
  std::vector<Stream*> side_streams;
  std::map<const char*, Block> blocks;
  std::map<std::string, long> counts;
};

// Never destroyed, since torch calls CUDA from its own destructors.
Runtime& runtime() {
  static Runtime* one = new Runtime;
  return *one;
}

thread_local int current_device = 0;

// Run a call that needs a context. As in CUDA, such a call fails in a forked child.
template <typename Call>
cudaError_t in_context(Call call) {
  if (runtime().owner != getpid()) return cudaErrorInitializationError;
  std::lock_guard<std::mutex> lock(runtime().mutex);
  runtime().has_context[current_device] = true;
  call();
  return cudaSuccess;
}

bool is_default(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

Stream& stream_of(cudaStream_t stream) {
  return is_default(stream) ? runtime().default_streams[current_device]
                            : *reinterpret_cast<Stream*>(stream);
}

Event& event_of(cudaEvent_t event) { return *reinterpret_cast<Event*>(event); }

cudaMemoryType type_of(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto after = runtime().blocks.upper_bound(address);
  if (after == runtime().blocks.begin()) return cudaMemoryTypeUnregistered;
  auto [start, block] = *std::prev(after);
  return address < start + block.size ? block.type : cudaMemoryTypeUnregistered;
}

// The side streams go first, which is the worst order for memory that they reuse too early.
void run_everything() {
  for (Stream* stream : runtime().side_streams) stream->run();
  for (Stream& stream : runtime().default_streams) stream.run();
}

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  return in_context([&] {
    *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(*pointer, size, MADV_DONTFORK);
    runtime().blocks[static_cast<char*>(*pointer)] = {size, type};
  });
}

cudaError_t release(void* pointer) {
  return in_context([&] {
    if (auto entry = runtime().blocks.extract(static_cast<char*>(pointer))) {
      run_everything();
      munmap(pointer, entry.mapped().size);
    }
  });
}

int succeed() { return 0; }

}  // namespace

extern "C" {

// For the tests.

long stand_in_count(const char* name) {
  std::lock_guard<std::mutex> lock(runtime().mutex);
  return runtime().counts[name];
}

int stand_in_has_context(int device) { return runtime().has_context[device]; }

// The driver, of which torch asks one thing.

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = runtime().has_context[device];
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  bool known = std::strcmp(name, "cuDevicePrimaryCtxGetState") == 0;
  *function = known ? reinterpret_cast<void*>(cuDevicePrimaryCtxGetState)
                    : reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = DEVICES;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

// Since CUDA 12, selecting a device opens its context.
cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return in_context([] {});
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "stand-in");
  properties->major = 9;
  properties->totalGlobalMem = size_t{1} << 33;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  return in_context([] {
    runtime().counts["host waits"]++;
    run_everything();
  });
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate(pointer, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) { return release(pointer); }

cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  if (runtime().owner != getpid()) return cudaErrorInitializationError;
  std::lock_guard<std::mutex> lock(runtime().mutex);
  *attributes = {};
  attributes->type = type_of(pointer);
  return cudaSuccess;
}

// A copy from or to pageable memory is over when the call returns. Any other is only queued.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return in_context([&] {
    bool pageable =
        type_of(from) == cudaMemoryTypeUnregistered || type_of(to) == cudaMemoryTypeUnregistered;
    stream_of(stream).add([=] { std::memcpy(to, from, size); });
    if (pageable) stream_of(stream).run();
    if (kind != cudaMemcpyHostToDevice) return;
    runtime().counts[pageable ? "pageable copies" : "pinned copies"]++;
    if (!is_default(stream)) runtime().counts["side copies"]++;
  });
}

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return in_context([&] {
    *stream = reinterpret_cast<cudaStream_t>(runtime().side_streams.emplace_back(new Stream));
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return in_context([&] {
    runtime().counts["host waits"]++;
    stream_of(stream).run();
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return in_context([&] { stream_of(stream).add([place = event_of(event)] { place.wait(); }); });
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return in_context([&] { *event = reinterpret_cast<cudaEvent_t>(new Event); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return in_context([&] { delete &event_of(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context([&] { event_of(event) = {&stream_of(stream), stream_of(stream).queued}; });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  bool reached = true;
  cudaError_t error = in_context([&] { reached = event_of(event).reached(); });
  return reached ? error : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return in_context([&] {
    runtime().counts["host waits"]++;
    event_of(event).wait();
  });
}

// No graph is ever captured, and a kernel is only counted.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return in_context([] { runtime().counts["kernels"]++; });
}

}  // extern "C"
