package checkpoint

import (
	"context"
	"io"

	"drover.dev/drover/checkpoint/memory/segments"
	"drover.dev/drover/checkpoint/state"
)

// surveySegments returns the sizes of the segments that the next pass sends.
func (c *criuCapture) surveySegments() (map[segments.ID]int64, error) {
	var processes segments.Processes
	for _, container := range c.pod.Containers {
		pids, err := container.Pids()
		if err != nil {
			return nil, err
		}
		if container == c.container {
			processes.Own = pids
		} else {
			processes.Others = append(processes.Others, pids...)
		}
	}
	return c.segments.Survey(processes), nil
}

func (c *criuCapture) sendSegments(ctx context.Context, sink state.Sink, pass func(context.Context, io.Writer) error) error {
	if !c.segments.Used() {
		return nil
	}
	return sink(ctx, state.Segments(c.container.Name), func(w io.Writer) error { return pass(ctx, w) })
}
