package shim

import (
	"context"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/fifo"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"drover.dev/drover/checkpoint/criu"
	shimv1 "drover.dev/drover/proto/shim/v1"
)

// outputTimeout bounds the wait for containerd to open its end of a FIFO.
const outputTimeout = 2 * time.Second

// standIn is a process that containerd is told about but that does not exist: a
// parked container, a finished init container, or an answered probe.
type standIn struct {
	stdin, stdout, stderr string
	// finished makes it exit with finalStatus as soon as it is started.
	finished    bool
	finalStatus uint32
	// over is closed when it has exited, or a real process has taken its place.
	over chan struct{}
	// restore is nil until it has been prepared. The pod's starting guards it. It must be closed before the
	// container's deletion, which the stock service holds back while runc runs.
	restore *criu.Restore

	mu         sync.Mutex
	status     task.Status
	exitStatus uint32
	exitedAt   *timestamppb.Timestamp
}

func newStandIn(stdin, stdout, stderr string, finished bool) *standIn {
	return &standIn{stdin: stdin, stdout: stdout, stderr: stderr, finished: finished, over: make(chan struct{}), status: task.Status_CREATED}
}

func (s *standIn) start() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.status == task.Status_CREATED {
		s.status = task.Status_RUNNING
	}
}

// exit returns false if it has exited already.
func (s *standIn) exit(ctx context.Context, status uint32) bool {
	s.mu.Lock()
	if s.status == task.Status_STOPPED {
		s.mu.Unlock()
		return false
	}
	s.status, s.exitStatus, s.exitedAt = task.Status_STOPPED, status, timestamppb.Now()
	s.mu.Unlock()

	// containerd waits for the end of a process's output.
	ctx, cancel := context.WithTimeout(ctx, outputTimeout)
	defer cancel()
	for _, path := range []string{s.stdout, s.stderr} {
		if isFifo, _ := fifo.IsFifo(path); isFifo {
			if output, err := fifo.OpenFifo(ctx, path, unix.O_WRONLY, 0); err == nil {
				_ = output.Close()
			}
		}
	}
	close(s.over)
	return true
}

// readOutput stands in for containerd as the reader of the output, and takes none of it.
// Opening a FIFO to write waits for a reader, and a frozen pod must not wait for containerd.
func (s *standIn) readOutput() (stop func()) {
	var readers []*os.File
	for _, path := range []string{s.stdout, s.stderr} {
		if reader, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
			readers = append(readers, reader)
		}
	}
	return func() {
		for _, reader := range readers {
			_ = reader.Close()
		}
	}
}

func (s *standIn) state() *taskapi.StateResponse {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &taskapi.StateResponse{
		Status: s.status, ExitStatus: s.exitStatus, ExitedAt: s.exitedAt,
		Stdin: s.stdin, Stdout: s.stdout, Stderr: s.stderr,
	}
}

// isCommand reports whether args is one of a container's probes or hooks.
func isCommand(commands []*shimv1.Command, container string, args []string) bool {
	return slices.ContainsFunc(commands, func(c *shimv1.Command) bool {
		return c.GetContainer() == container && slices.EqualFunc(c.GetArgs(), args, expandsTo)
	})
}

// expandsTo reports whether the kubelet could have made arg from a probe's
// pattern: it turns $$ into $, and $(NAME) into a variable's value.
func expandsTo(pattern, arg string) bool {
	if pattern == arg {
		return true
	}
	expression := regexp.MustCompile(`\$\$|\$\([^)]*\)|.`).ReplaceAllStringFunc(pattern, func(token string) string {
		if strings.HasPrefix(token, "$(") {
			return ".*"
		}
		return regexp.QuoteMeta(strings.Replace(token, "$$", "$", 1))
	})
	matches, _ := regexp.MatchString("(?s)^"+expression+"$", arg)
	return matches
}
