package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"

	"golang.org/x/sys/unix"
)

// flusherName is the name under which this program starts itself as a flusher.
const flusherName = "drover-flusher"

func init() {
	if os.Args[0] == flusherName {
		serveFlushes(os.Stdin, os.Stdout)
		os.Exit(0)
	}
}

// Flusher writes out what the node has cached of a pod's volumes. Another node that mounts
// them then sees all that the pod wrote, also through a mapping. A nil one has no volumes.
//
// A child process makes the calls. Nothing interrupts syncfs on a disk that hangs, and a
// process with a thread in it cannot even be killed.
type Flusher struct {
	child    *exec.Cmd
	volumes  []volume
	requests *json.Encoder
	answers  *json.Decoder
}

type volume struct{ Source, Destination string }

// NewFlusher takes the paths at which the pod's containers mount the volumes, by container name. Close the result.
func (p Pod) NewFlusher(mountPoints map[string][]string) (*Flusher, error) {
	f := &Flusher{child: &exec.Cmd{Path: "/proc/self/exe", Args: []string{flusherName, p.Namespace + "/" + p.Name}}}
	for _, c := range p.Containers {
		if len(mountPoints[c.Name]) == 0 {
			continue
		}
		spec, err := c.Bundle.Spec()
		if err != nil {
			return nil, err
		}
		for _, m := range spec.Mounts {
			if slices.Contains(mountPoints[c.Name], m.Destination) {
				f.volumes = append(f.volumes, volume{m.Source, m.Destination})
			}
		}
	}
	if f.volumes == nil {
		return nil, nil
	}
	requests, inErr := f.child.StdinPipe()
	answers, outErr := f.child.StdoutPipe()
	if err := errors.Join(inErr, outErr, f.child.Start()); err != nil {
		return nil, fmt.Errorf("start the flusher of volumes: %w", err)
	}
	f.requests, f.answers = json.NewEncoder(requests), json.NewDecoder(answers)
	return f, nil
}

// Flush returns when all is written, or ctx ends. After an error only Close may be called.
func (f *Flusher) Flush(ctx context.Context) error {
	if f == nil {
		return nil
	}
	var failure string
	answered := make(chan error, 1)
	go func() { answered <- errors.Join(f.requests.Encode(f.volumes), f.answers.Decode(&failure)) }()
	select {
	case <-ctx.Done():
		return fmt.Errorf("flush the pod's volumes: %w", context.Cause(ctx))
	case err := <-answered:
		if err != nil {
			return fmt.Errorf("the flusher of volumes has ended: %w", err)
		} else if failure != "" {
			return errors.New(failure)
		}
		return nil
	}
}

// Close does not wait for a flush that hangs.
func (f *Flusher) Close() {
	if f != nil {
		_ = f.child.Process.Kill()
		go func() { _ = f.child.Wait() }()
	}
}

func serveFlushes(in io.Reader, out io.Writer) {
	var volumes []volume
	for requests, answers := json.NewDecoder(in), json.NewEncoder(out); requests.Decode(&volumes) == nil; {
		var failure string
		for _, v := range volumes {
			// A subPath can be a FIFO.
			file, err := os.OpenFile(v.Source, os.O_RDONLY|unix.O_NONBLOCK, 0)
			if err == nil {
				err = errors.Join(unix.Syncfs(int(file.Fd())), file.Close())
			}
			if err != nil {
				failure = fmt.Sprintf("flush the volume at %s: %v", v.Destination, err)
				break
			}
		}
		_ = answers.Encode(failure) // If the parent has gone, so have its requests.
	}
}
