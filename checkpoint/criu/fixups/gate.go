package fixups

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// The gate holds the first part of an option from the start. If the rest never comes, because this
	// process has died, CRIU refuses the option and exits before it has touched the container.
	optionBegun, optionEnded = "network-lock sk", "ip\n"

	// arrivalPatience bounds the wait for CRIU to reach the gate. One that is later only lengthens the pause.
	arrivalPatience = 2 * time.Second
)

// Gate is a pipe that CRIU takes for its configuration file. So runc and CRIU start before the pause,
// and wait there.
type Gate struct{ writer *os.File }

// NewGate also returns the end that CRIU must inherit as descriptor gateFd. It leaves a link in dir.
func NewGate(v View, dir, configPath string, gateFd int) (_ Gate, reader *os.File, err error) {
	link := filepath.Join(dir, "gate")
	if err := os.Symlink(fmt.Sprint("/proc/self/fd/", gateFd), link); err != nil {
		return Gate{}, nil, err
	}
	if err := v.cover(configPath, link); err != nil {
		return Gate{}, nil, err
	}
	reader, writer, err := os.Pipe()
	if err == nil {
		_, err = writer.WriteString(optionBegun)
	}
	return Gate{writer}, reader, err
}

// NewNamedGate makes a gate at path, for a CRIU that can be given no descriptor.
func NewNamedGate(path string) (Gate, error) {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return Gate{}, fmt.Errorf("make %s: %w", path, err)
	}
	writer, err := os.OpenFile(path, os.O_RDWR, 0)
	if err == nil {
		_, err = writer.WriteString(optionBegun)
	}
	return Gate{writer}, err
}

// Reached reports whether CRIU has begun to read.
func (g Gate) Reached() bool {
	unread, err := unix.IoctlGetInt(int(g.writer.Fd()), unix.TIOCINQ)
	return err != nil || unread == 0
}

// AwaitArrival returns once CRIU reads from the gate, or has ended.
func (g Gate) AwaitArrival() {
	fds := []unix.PollFd{{Fd: int32(g.writer.Fd())}} // It reports only that no reader is left.
	for deadline := time.Now().Add(arrivalPatience); !g.Reached() && time.Now().Before(deadline); {
		if ended, _ := unix.Poll(fds, 1); ended > 0 {
			return
		}
	}
}

// Open lets CRIU go on, with these options.
func (g Gate) Open(options []byte) error {
	_, err := g.writer.Write(append([]byte(optionEnded), options...))
	return errors.Join(err, g.writer.Close())
}

// Abandon makes a CRIU that still waits fail.
func (g Gate) Abandon() { _ = g.writer.Close() }
