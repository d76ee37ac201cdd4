// Package helper holds the jobs that need a process of their own inside the pause. They share one program, which
// links next to nothing so that it starts in a millisecond. The name under which it is started chooses the job.
package helper

import (
	"os"
	"path"
	"strconv"
	"syscall"

	"drover.dev/drover/checkpoint/criu/fixups/quiet"
	"drover.dev/drover/internal/layout"
)

// Path is the program's. Under that name it is CRIU.
var Path = layout.Root + "/" + layout.Helper

// The names of its other jobs.
const (
	// Hold is a CRIU action script. It needs the link Outside beside it.
	Hold = "hold"
	// PidCounter must be started inside a PID namespace, with one thread for Go code.
	PidCounter = "pid-counter"
)

// Main does not return.
func Main() {
	job := runCRIU
	switch path.Base(os.Args[0]) {
	case Hold:
		job = hold
	case PidCounter:
		job = countPids
	}
	if err := job(); err != nil {
		_, _ = os.Stderr.WriteString(os.Args[0] + ": " + err.Error() + "\n")
		os.Exit(1)
	}
	os.Exit(0)
}

// runCRIU becomes Debian's CRIU as it is, with its own loader and libraries, Drover's tar, and none of the system's plugins.
func runCRIU() error {
	home := path.Dir(path.Dir(Path))
	if err := os.Setenv("CRIU_LIBS_DIR", path.Dir(Path)); err != nil {
		return err
	}
	layout.PrependPath(path.Join(layout.Root, path.Dir(layout.Tar)))
	if len(os.Args) == 3 && os.Args[1] == "swrk" {
		server, _ := strconv.Atoi(os.Args[2])
		_ = quiet.Request(server) // A long log costs only time.
	}
	loader := []string{home + "/libexec/criu", "--inhibit-cache", "--library-path", home + "/lib", home + "/sbin/criu"}
	return syscall.Exec(loader[0], append(loader, os.Args[1:]...), os.Environ())
}
