package criu

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/helper"
	"drover.dev/drover/checkpoint/proc/freezer"
)

// hold is the action script that ends a restore frozen.
type hold struct {
	script string
	// question and answer are nil unless the script runs in the pod's PID namespace.
	question, answer *os.File
}

func installHold(dir Dir, sharesPids bool) (*hold, error) {
	outside, err := freezer.Of(os.Getpid())
	if err != nil {
		return nil, err
	}
	h := &hold{script: dir.file(helper.Hold)}
	if err := errors.Join(os.Symlink(string(outside), dir.file(helper.Outside)), os.Symlink(helper.Path, h.script)); err != nil || !sharesPids {
		return h, err
	}
	if h.question, err = openFIFO(dir.file(helper.Question)); err == nil {
		h.answer, err = openFIFO(dir.file(helper.Answer))
	}
	if err != nil {
		h.close()
		return nil, err
	}
	go h.moveCRIU(outside)
	return h, nil
}

func openFIFO(path string) (*os.File, error) {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return nil, &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

// moveCRIU gives no answer if it fails, and the script then ends the restore.
func (h *hold) moveCRIU(to freezer.Cgroup) {
	defer h.close()
	var pid int
	if _, err := fmt.Fscanln(h.question, &pid); err == nil && os.WriteFile(filepath.Join(string(to), "cgroup.procs"), []byte(strconv.Itoa(pid)), 0) == nil {
		_, _ = h.answer.Write([]byte{0})
	}
}

// close may be repeated.
func (h *hold) close() { _, _ = h.question.Close(), h.answer.Close() }
