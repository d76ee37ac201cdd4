// Package state is the form of a captured pod: its parts, and how they are written down. A capture gives each pass
// over a part to a Sink, and a restore's staging takes the same passes, from a peer or from a spool.
package state

import (
	"context"
	"io"
	"strings"
)

// Kind tells a receiver where a part goes.
type Kind int

// The kinds. Spools and the agents' protocol have these numbers.
const (
	KindMemory Kind = iota + 1
	KindImages
	KindFiles
)

// Part names one part of a pod's state.
type Part struct {
	Kind Kind
	Name string
}

// Memory is a container's private anonymous memory, in frames.
func Memory(container string) Part { return Part{KindMemory, container} }

// Segments is a container's shared memory, in frames.
func Segments(container string) Part { return Part{KindFiles, "shared memory of " + container} }

// Images is CRIU's images of a container, with the Notes among them.
func Images(container string) Part { return Part{KindImages, container} }

// Held is the Notes on the files that a container holds.
func Held(container string) Part { return Part{KindFiles, heldPrefix + container} }

const heldPrefix = "open files of "

// Log is the lines that a container has added to its log.
func Log(container string) Part { return Part{KindFiles, "log of " + container} }

// Tree is one of the pod's file trees, as package files writes it.
func Tree(name string) Part { return Part{KindFiles, name} }

// Summary is the last part of a pod that is stored.
func Summary() Part { return Part{KindFiles, "summary of the pod"} }

// Restart is an empty part that tells a spool to drop all but memory, since the other parts will begin anew.
func Restart() Part { return Part{KindFiles, "restart of the pod's files"} }

// Whole reports whether each pass over the part makes the earlier ones needless.
func (p Part) Whole() bool {
	return p.Kind == KindImages || p == Summary() || p.Kind == KindFiles && strings.HasPrefix(p.Name, heldPrefix)
}

// Sink delivers one pass over a part, which write produces. It returns when the
// other side has applied all of it. It is called concurrently for different parts.
type Sink func(ctx context.Context, part Part, write func(io.Writer) error) error

// Into returns a sink for a receiver in this process.
func Into(receive func(context.Context, Part, io.Reader) error) Sink {
	return func(ctx context.Context, part Part, write func(io.Writer) error) error {
		r, w := io.Pipe()
		defer func() { _ = r.Close() }()
		go func() { _ = w.CloseWithError(write(w)) }()
		return receive(ctx, part, r)
	}
}
