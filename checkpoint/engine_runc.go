package checkpoint

import (
	"context"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/state"
)

// RuncEngine is the CRIUEngine for containers on the stock runtime, whose captures may have to be delivered again.
type RuncEngine struct{ CRIUEngine }

// Open leaves shared memory to CRIU, since Redeliver would not know which of it the images lack.
func (e RuncEngine) Open(pod Pod, c Container, dir criu.Dir) ContainerCapture {
	capture := e.open(pod, c, dir)
	capture.segments.TakeNoMore()
	return capture
}

// Redeliver delivers the whole of a pod that is still frozen from its dump, which a capture by a RuncEngine or a
// KubeletEngine made in dir, also in an earlier process. A second dump would hold the signals sent since.
func Redeliver(ctx context.Context, engine Engine, pod Pod, dir string, sink state.Sink) error {
	trees, err := pod.Trees()
	if err != nil {
		return err
	}
	capture := NewCapture(engine, pod, trees, dir, sink)
	defer capture.Close()
	if err := capture.openFiles.Survey(); err != nil {
		return err
	}
	return capture.Deliver(ctx)
}
