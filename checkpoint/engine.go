package checkpoint

import (
	"context"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/state"
)

// Engine captures the processes of containers. It never harms them: whatever was
// done, by this process or an earlier one, Thaw lets a container run on.
type Engine interface {
	// Open begins a capture, with dir as its work folder.
	Open(pod Pod, c Container, dir criu.Dir) ContainerCapture
	// Thaw undoes a capture that is closed or whose process has died, and removes
	// what it left outside dir. A container that has ended is no error.
	Thaw(ctx context.Context, pod Pod, c Container, dir criu.Dir) error
}

// ContainerCapture captures one container. Its methods are called in this order,
// Precopy any number of times, and Close also after an error.
type ContainerCapture interface {
	// Precopy sends what it can while the container runs.
	Precopy(ctx context.Context, sink state.Sink) error
	// Prepare does what need not be inside the pause.
	Prepare(ctx context.Context) error
	Freeze(ctx context.Context) error
	// Dump returns once CRIU has finished with the container's memory and files.
	Dump(ctx context.Context, tables proc.Tables) error
	// Deliver returns once all process state is on the other side.
	Deliver(ctx context.Context, sink state.Sink) error
	// Settle returns once the container is certain to stay frozen.
	Settle() error
	Close()
}
