// Package charge has the pages of tmpfs files counted against another cgroup.
//
// The kernel charges a page to the process that first touches it, for as long as
// the page exists, and all threads of a process share one memory cgroup. So a
// child process in that cgroup allocates each page before the caller fills it.
package charge

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/proc/freezer"
)

// childName is the name under which this program starts itself as the child.
const childName = "drover-charge"

// A request is a range of a file, whose descriptor comes with it. The answer is an errno.
type request struct {
	Offset, Length int64
}

func init() {
	if os.Args[0] == childName {
		serve(unix.Stdin)
		os.Exit(0)
	}
}

// serve returns when the parent has gone.
func serve(socket int) {
	var r request
	data, control := make([]byte, binary.Size(r)), make([]byte, unix.CmsgSpace(4))
	for {
		n, _, _, _, err := unix.Recvmsg(socket, data, control, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if _, err := binary.Decode(data[:max(n, 0)], binary.NativeEndian, &r); err != nil {
			return
		}
		file := int(binary.NativeEndian.Uint32(control[unix.CmsgLen(0):]))
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			err = unix.Fallocate(file, unix.FALLOC_FL_KEEP_SIZE, r.Offset, r.Length)
		}
		_ = unix.Close(file)
		errno, _ := errors.AsType[unix.Errno](err)
		if _, err := unix.Write(socket, []byte{byte(errno)}); err != nil {
			return
		}
	}
}

// Account allocates in the memory cgroup of one process. It is safe for concurrent use.
type Account struct {
	pid int

	mu     sync.Mutex
	child  *exec.Cmd
	socket *os.File
}

// To returns an Account for the cgroup of a process. Its child starts when first needed.
func To(pid int) *Account { return &Account{pid: pid} }

// Allocate gives a range of an open tmpfs file its pages, and leaves its size and content.
func (a *Account) Allocate(fd int, offset, length int64) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.child == nil {
		if err := a.start(); err != nil {
			return errors.Join(fmt.Errorf("enter the pod's cgroup: %w", err), a.stop())
		}
	}
	data, _ := binary.Append(nil, binary.NativeEndian, request{offset, length})
	answer := make([]byte, 1)
	err := unix.Sendmsg(int(a.socket.Fd()), data, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL)
	if err == nil {
		_, err = a.socket.Read(answer)
	}
	if err != nil {
		return fmt.Errorf("the pod was stopped, or its files in memory pass its memory limit: %w", err)
	} else if answer[0] != 0 {
		return unix.Errno(answer[0])
	}
	return nil
}

func (a *Account) start() error {
	cgroup, err := freezer.Folder(a.pid, "memory")
	if err != nil {
		return err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	theirs := os.NewFile(uintptr(pair[1]), childName)
	defer func() { _ = theirs.Close() }()
	a.socket = os.NewFile(uintptr(pair[0]), childName)
	child := &exec.Cmd{Path: "/proc/self/exe", Args: []string{childName}, Stdin: theirs}
	if err := child.Start(); err != nil {
		return err
	}
	a.child = child
	return errors.Join(
		// At the pod's limit, it is the child that must die.
		os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", child.Process.Pid), []byte("1000"), 0),
		os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte(strconv.Itoa(child.Process.Pid)), 0),
	)
}

// Close ends the child. The pages stay charged.
func (a *Account) Close() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.stop()
}

func (a *Account) stop() (err error) {
	if a.socket != nil {
		err = a.socket.Close()
	}
	if a.child != nil {
		_ = a.child.Process.Kill()
		_ = a.child.Wait()
	}
	a.child, a.socket = nil, nil
	return err
}
