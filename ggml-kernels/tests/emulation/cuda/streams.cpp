/* Streams, events and graphs. Work runs only when something waits for it, which exposes a missing wait. There
 * is no default stream: it would hold up the host program's own work. */
#include <chrono>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "runtime.h"

using work_list = std::vector<std::function<void()>>;
using event_time = std::optional<std::chrono::steady_clock::time_point>;

struct CUstream_st {
    int device;
    work_list queue;
    std::optional<work_list> captured;
    std::thread::id capturer;
};

struct CUevent_st {
    std::shared_ptr<event_time> time; /* of the last record, once the stream gets there */
};

struct CUgraph_st {
    work_list nodes;
};

struct CUgraphExec_st {
    std::shared_ptr<work_list> nodes;
};

namespace emulation {
namespace {

std::set<cudaStream_t> streams;

CUstream_st &checked(cudaStream_t stream) {
    if (!streams.count(stream))
        fault("there is no stream %p", (void *)stream);
    return *stream;
}

cudaError_t submit(CUstream_st &stream, std::function<void()> work) {
    if (stream.device != current_device())
        return refuse(cudaErrorInvalidResourceHandle, "a stream of device %d while device %d is current",
                      stream.device, current_device());
    (stream.captured ? *stream.captured : stream.queue).push_back(std::move(work));
    return cudaSuccess;
}

void run_queue(CUstream_st &stream) {
    for (const auto &work : std::exchange(stream.queue, {}))
        work();
    finish_kernel();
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

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
    return submit(checked(stream), [work = std::move(work)] {
        finish_kernel();
        work();
    });
}

cudaError_t enqueue(cudaStream_t stream, const kernel_launch &launch) {
    return submit(checked(stream), [launch] { start_kernel(launch); });
}

cudaError_t drain(cudaStream_t stream) {
    if (is_capturing(stream))
        return refuse(cudaErrorStreamCaptureUnsupported, "to wait for a stream that is being captured");
    run_queue(*stream);
    return cudaSuccess;
}

void drain_device(int ordinal) {
    for (cudaStream_t stream : streams)
        if (stream->device == ordinal)
            run_queue(*stream);
}

bool is_capturing(cudaStream_t stream) {
    return checked(stream).captured.has_value();
}

cudaError_t check_not_capturing(const char *call) {
    for (cudaStream_t stream : streams)
        if (stream->captured && stream->capturer == std::this_thread::get_id())
            return refuse(cudaErrorStreamCaptureUnsupported, "%s during a capture", call);
    return cudaSuccess;
}

} // namespace emulation

using namespace emulation;

/* ---- Streams ---- */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    const runtime_call call;
    if (!call.error) {
        streams.insert(*stream = new CUstream_st{current_device()});
        infer_emulation_counts.n_live_objects++;
    }
    return call.error;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const runtime_call call;
    run_queue(checked(stream));
    streams.erase(stream);
    delete stream;
    infer_emulation_counts.n_live_objects--;
    return call.error;
}

/* A device that has failed does nothing later, so the work is done now even if the call fails. */
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const runtime_call call;
    const cudaError_t error = drain(stream);
    return call.error ? call.error : error;
}

/* ---- Events ---- */

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return create(event, {});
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
    event->time = std::make_shared<event_time>();
    return enqueue(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    const runtime_call call;
    if (call.error)
        return call.error;
    if (!start->time || !end->time)
        return refuse(cudaErrorInvalidResourceHandle, "to time an event that was never recorded");
    if (!*start->time || !*end->time)
        return refuse(cudaErrorNotReady, "to time an event that nothing has waited for");
    *milliseconds = std::chrono::duration<float, std::milli>(**end->time - **start->time).count();
    return cudaSuccess;
}

/* ---- Graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    const runtime_call call;
    if (call.error)
        return call.error;
    if (is_capturing(stream))
        return refuse(cudaErrorStreamCaptureUnsupported, "to capture a stream twice");
    stream->captured.emplace();
    stream->capturer = std::this_thread::get_id();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    const runtime_call call;
    *graph = nullptr;
    if (!is_capturing(stream))
        return refuse(cudaErrorInvalidValue, "to end a capture that never began");
    if (!call.error) {
        *graph = new CUgraph_st{std::move(*stream->captured)};
        infer_emulation_counts.n_live_objects++;
    }
    stream->captured.reset();
    return call.error;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long) {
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
