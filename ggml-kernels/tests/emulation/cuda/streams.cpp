/* Streams, events and graphs. Work runs only when something waits for it, which exposes a missing wait. */
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "runtime.h"

using work_list = std::vector<std::function<void()>>;
using clock_time = std::chrono::steady_clock::time_point;

struct CUstream_st {
    int device;
    bool follows_default_stream;
    std::deque<std::function<void()>> queue;
    std::optional<work_list> captured;
    std::thread::id strict_capturer; /* which may not make calls that wait */
};

struct CUevent_st {
    unsigned flags;
    cudaStream_t stream;
    std::shared_ptr<std::optional<clock_time>>
        mark; /* of the last record, with its time once it is reached */
};

struct CUgraph_st {
    work_list nodes;
};

struct CUgraphExec_st {
    std::shared_ptr<work_list> nodes;
};

namespace emulation {
namespace {

std::map<cudaStream_t, std::unique_ptr<CUstream_st>> streams;
std::map<std::pair<int, std::thread::id>, cudaStream_t> implicit_streams;

cudaStream_t add_stream(bool follows_default_stream) {
    cudaStream_t stream = new CUstream_st{current_device(), follows_default_stream};
    streams[stream].reset(stream);
    return stream;
}

CUstream_st &resolve(cudaStream_t stream) {
    if (stream && stream != cudaStreamPerThread) {
        if (!streams.count(stream))
            fault("there is no stream %p", (void *)stream);
        return *stream;
    }
    cudaStream_t &implicit =
        implicit_streams[{current_device(), stream ? std::this_thread::get_id() : std::thread::id()}];
    if (!implicit)
        implicit = add_stream(true);
    return *implicit;
}

void run_next(CUstream_st &stream) {
    const std::function<void()> work = std::move(stream.queue.front());
    stream.queue.pop_front();
    work();
}

void run_all(CUstream_st &stream) {
    while (!stream.queue.empty())
        run_next(stream);
    finish_kernel();
}

/* The default stream and those that are not cudaStreamNonBlocking wait for each other. */
void run_predecessors(CUstream_st &stream) {
    CUstream_st &default_stream = resolve(nullptr);
    if (&stream == &default_stream) {
        for (const auto &[other, owner] : streams)
            if (other != &stream && other->device == stream.device && other->follows_default_stream)
                run_all(*other);
    } else if (stream.follows_default_stream) {
        run_all(default_stream);
    }
}

cudaError_t submit(cudaStream_t handle, std::function<void()> work) {
    CUstream_st &stream = resolve(handle);
    if (stream.device != current_device())
        return refuse(cudaErrorInvalidResourceHandle, "a stream of device %d while device %d is current",
                      stream.device, current_device());
    if (stream.captured) {
        stream.captured->push_back(std::move(work));
    } else {
        run_predecessors(stream);
        stream.queue.push_back(std::move(work));
    }
    return cudaSuccess;
}

void reach(const CUevent_st &event) {
    while (event.mark && !*event.mark)
        run_next(*event.stream);
}

template <class Object> cudaError_t create(Object **out, Object object) {
    const runtime_call call;
    if (!call.error) {
        *out = new Object(std::move(object));
        infer_emulation_counts.n_live_objects++;
    }
    return call.error;
}

/* The object goes even if the call fails, as it would with the device. */
template <class Object> cudaError_t destroy(Object *object) {
    const runtime_call call;
    if (!object)
        return refuse(cudaErrorInvalidValue, "to destroy NULL");
    delete object;
    infer_emulation_counts.n_live_objects--;
    return call.error;
}

} // namespace

cudaError_t enqueue(cudaStream_t handle, std::function<void()> work) {
    return submit(handle, [work = std::move(work)] {
        finish_kernel();
        work();
    });
}

cudaError_t enqueue(cudaStream_t handle, const kernel_launch &launch) {
    return submit(handle, [launch] { start_kernel(launch); });
}

cudaError_t drain(cudaStream_t handle) {
    CUstream_st &stream = resolve(handle);
    if (stream.captured)
        return refuse(cudaErrorStreamCaptureUnsupported, "to wait for a stream that is being captured");
    run_predecessors(stream);
    run_all(stream);
    return cudaSuccess;
}

void drain_device(int ordinal) {
    for (const auto &[stream, owner] : streams)
        if (stream->device == ordinal)
            run_all(*stream);
}

bool is_capturing(cudaStream_t stream) {
    return resolve(stream).captured.has_value();
}

cudaError_t check_not_capturing(const char *call) {
    for (const auto &[stream, owner] : streams)
        if (stream->captured && stream->strict_capturer == std::this_thread::get_id())
            return refuse(cudaErrorStreamCaptureUnsupported, "%s during a capture", call);
    return cudaSuccess;
}

} // namespace emulation

using namespace emulation;

cudaError_t cudaDeviceSynchronize() {
    const runtime_call call;
    drain_device(current_device());
    return call.error ? call.error : check_not_capturing(__func__);
}

/* ---- Streams ---- */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    const runtime_call call;
    if (!call.error) {
        *stream = add_stream(!(flags & cudaStreamNonBlocking));
        infer_emulation_counts.n_live_objects++;
    }
    return call.error;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const runtime_call call;
    if (!stream)
        return refuse(cudaErrorInvalidResourceHandle, "to destroy the default stream");
    run_all(resolve(stream));
    streams.erase(stream);
    infer_emulation_counts.n_live_objects--;
    return call.error;
}

/* A device that has failed does nothing later either, so the work is done all the same. */
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const runtime_call call;
    const cudaError_t error = drain(stream);
    return call.error ? call.error : error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    const runtime_call call;
    return call.error ? call.error : enqueue(stream, [awaited = *event] { reach(awaited); });
}

/* ---- Events ---- */

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return create(event, {flags});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return destroy(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    const runtime_call call;
    if (call.error)
        return call.error;
    if (is_capturing(stream))
        fault("events in a capture are not emulated");
    const auto mark = std::make_shared<std::optional<clock_time>>();
    const cudaError_t error = enqueue(stream, [mark] { *mark = std::chrono::steady_clock::now(); });
    if (!error)
        *event = {event->flags, &resolve(stream), mark};
    return error;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    const runtime_call call;
    reach(*event);
    return call.error;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    const runtime_call call;
    if (call.error)
        return call.error;
    if (!start->mark || !end->mark || (start->flags | end->flags) & cudaEventDisableTiming)
        return refuse(cudaErrorInvalidResourceHandle, "to time an event that has no time");
    if (!*start->mark || !*end->mark)
        return refuse(cudaErrorNotReady, "to time an event that nothing has waited for");
    *milliseconds = std::chrono::duration<float, std::milli>(**end->mark - **start->mark).count();
    return cudaSuccess;
}

/* ---- Graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    const runtime_call call;
    if (call.error)
        return call.error;
    CUstream_st &stream = resolve(handle);
    if (!handle || stream.captured)
        return refuse(cudaErrorStreamCaptureUnsupported, "to capture the default stream, or a stream twice");
    stream.captured.emplace();
    stream.strict_capturer =
        mode == cudaStreamCaptureModeRelaxed ? std::thread::id() : std::this_thread::get_id();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t *graph) {
    const runtime_call call;
    CUstream_st &stream = resolve(handle);
    *graph = nullptr;
    if (!stream.captured)
        return refuse(cudaErrorInvalidValue, "to end a capture that never began");
    if (!call.error) {
        *graph = new CUgraph_st{std::move(*stream.captured)};
        infer_emulation_counts.n_live_objects++;
    }
    stream.captured.reset();
    return call.error;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    return create(executable, {std::make_shared<work_list>(graph->nodes)});
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    const runtime_call call;
    if (call.error || is_broken(__func__))
        return call.error;
    infer_emulation_counts.n_graph_launches++;
    return enqueue(stream, [nodes = executable->nodes] {
        for (const auto &node : *nodes)
            node();
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return destroy(graph);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return destroy(executable);
}
