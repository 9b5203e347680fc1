// Streams, events and graphs, and the order that they give to work.
#include <algorithm>
#include <utility>

#include "driver.h"

struct CUevent_st {
  Clock clock;
  bool recorded = false, awaited = false;
};

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

Handles<CUstream_st> streams;
Handles<CUevent_st> events;
Handles<CUgraph_st> graphs;
Handles<CUgraphExec_st> executables;

// What the host has waited for, and all that it has queued in each context.
Clock awaited;
std::map<CUcontext, Clock> queued;

void join(Clock& clock, const Clock& other) {
  for (const auto& [stream, count] : other) clock[stream] = std::max(clock[stream], count);
}

size_t count_in(const Clock& clock, CUstream stream) {
  const auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

CUevent_st& recorded_event(CUevent event) {
  require(events[event].recorded, "the event must have been recorded", CUDA_ERROR_INVALID_HANDLE);
  return *event;
}

}  // namespace

CUstream_st& stream_of(CUstream handle) {
  if (handle) return streams[handle];
  CUstream& default_stream = current_context()->default_stream;
  return *(default_stream ? default_stream : default_stream = new CUstream_st);
}

CUstream_st& idle_stream_of(CUstream handle) {
  CUstream_st& stream = stream_of(handle);
  require(!stream.capture, "the stream must not be capturing", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return stream;
}

void enqueue(CUstream handle, const Work& work) {
  CUstream_st& stream = stream_of(handle);
  if (stream.capture) stream.capture->work.push_back(work);
  else work(stream);
}

void require_no_strict_capture() {
  for (const auto& [stream, context] : streams.live) {
    const bool strict = stream->capture && stream->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    require(!strict, "every capture must be relaxed", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
}

size_t tick(CUstream_st& stream) { return queued[current_context()][&stream] = ++stream.clock[&stream]; }

bool follows(const CUstream_st* stream, const Clock& earlier) {
  return std::ranges::all_of(earlier, [&](const auto& entry) {
    const auto& [other, count] = entry;
    return count <= count_in(awaited, other) || (stream && count <= count_in(stream->clock, other));
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return fallible_call(__func__, [&] {
    require(flags == CU_STREAM_NON_BLOCKING, "the stand-in has only non-blocking streams");
    *stream = streams.create();
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return reliable_call(__func__, [&] { streams.destroy(&idle_stream_of(stream)); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return fallible_call(__func__, [&] { join(awaited, idle_stream_of(stream).clock); });
}

CUresult cuCtxSynchronize() {
  return reliable_call(__func__, [&] {
    for (const auto& [stream, context] : streams.live)
      if (context == current_context()) idle_stream_of(stream);
    join(awaited, queued[current_context()]);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return fallible_call(__func__, [&] {
    require(flags == CU_EVENT_DEFAULT, "the stand-in has only default events");
    *event = events.create();
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return fallible_call(__func__, [&] { events[event] = {idle_stream_of(stream).clock, true}; });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return fallible_call(__func__, [&] { join(idle_stream_of(stream).clock, recorded_event(event).clock); });
}

CUresult cuEventSynchronize(CUevent event) {
  return fallible_call(__func__, [&] { join(awaited, recorded_event(event).clock), event->awaited = true; });
}

// Bindings before CUDA 13 use the first name, and the header renames it.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return fallible_call(__func__, [&] {
    recorded_event(start);
    require(recorded_event(end).awaited, "the end must have been waited for", CUDA_ERROR_NOT_READY);
    *milliseconds = 1;
  });
}

extern "C" CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime(milliseconds, start, end);
}

CUresult cuEventDestroy(CUevent event) {
  return reliable_call(__func__, [&] { events.destroy(event); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return fallible_call(__func__, [&] {
    if (!stream) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED};
    idle_stream_of(stream).capture_mode = mode;
    stream->capture = graphs.create();
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return reliable_call(__func__, [&] {
    require(stream_of(stream).capture, "the stream must be capturing", CUDA_ERROR_ILLEGAL_STATE);
    *graph = std::exchange(stream->capture, nullptr);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return fallible_call(__func__, [&] { *executable = executables.create({graphs[graph]}); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return fallible_call(__func__, [&] {
    for (const Work& work : executables[executable].work) work(idle_stream_of(stream));
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return reliable_call(__func__, [&] { graphs.destroy(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return reliable_call(__func__, [&] { executables.destroy(executable); });
}

// One line for each kind of object of which any is live.
extern "C" const char* stand_in_live_objects() {
  const std::pair<const char*, size_t> counts[] = {{"allocations", live_allocations()},
                                                   {"streams", streams.live.size()},
                                                   {"events", events.live.size()},
                                                   {"graphs", graphs.live.size() + executables.live.size()}};
  std::string text;
  for (const auto& [kind, count] : counts)
    if (count > 0) text += std::string(kind) + ": " + std::to_string(count) + "\n";
  return answer(text);
}
