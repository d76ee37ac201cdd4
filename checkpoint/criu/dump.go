package criu

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/proc"
)

const (
	dumpLog  = "dump.log"
	dumpLock = "dump.lock"

	dumpGrace = 20 * time.Second

	// Descriptors that runc inherits. It gives CRIU 3 and up for its own purposes,
	// and lets higher ones through.
	statusFd     = 3
	pageServerFd = 10
	lockFd       = 11
	gateFd       = 12
)

// Dump is a dump of a frozen container, without its anonymous memory. The
// container stays whole and frozen.
//
// CRIU, killed halfway, may leave processes broken. So a dump that was given up, or
// whose caller died, runs on for dumpGrace; see AwaitDump.
type Dump struct {
	runc   *exec.Cmd
	bundle bundle.Bundle
	dir    Dir
	status *os.File
	// inherited is closed once runc has its own copies.
	inherited []*os.File
	stderr    bytes.Buffer
	// stopWatching spares a dump that has ended the wait for its grace. After it, nothing touches dir.
	stopWatching  func()
	stopHastening func()

	fixups.Smaps
	epolls fixups.Epolls
	gate   fixups.Gate
	// inPodNetwork is where CRIU runs.
	inPodNetwork bool
}

// PrepareDump does all that can be done before the pause. Close the result.
func PrepareDump(b bundle.Bundle, runtime bundle.Runtime, dir Dir) (_ *Dump, err error) {
	if err := dir.Create(); err != nil {
		return nil, err
	}
	spec, err := b.Spec()
	if err != nil {
		return nil, err
	}
	config, err := ConfigOf(b, spec)
	if err != nil {
		return nil, err
	}
	options, err := fixups.DevTTYOptions(b)
	hooked, hookedErr := leaveHookMounts(b)
	masks, masksErr := leaveMasks(b, spec)
	if err := errors.Join(err, hookedErr, masksErr); err != nil {
		return nil, err
	}
	if err := configure(b, spec, dir, dumpLog, slices.Concat(options, hooked, masks, []string{fmt.Sprint("ps-socket ", pageServerFd)})...); err != nil {
		return nil, err
	}
	d := &Dump{Smaps: fixups.Smaps{Dir: string(dir)}, bundle: b, dir: dir, inherited: make([]*os.File, gateFd-2), stopHastening: hastenBreakpoints()}
	defer func() {
		if err != nil {
			d.Close()
		}
	}()
	if d.View, err = fixups.NewView(); err != nil {
		return nil, err
	}
	if path := bundle.Joined(spec, specs.NetworkNamespace); path != "" {
		fixups.RefreshKernelFacts()
		if err := d.View.Join(path); err != nil {
			return nil, err
		}
		d.inPodNetwork = true
	}
	if d.gate, d.inherited[gateFd-3], err = fixups.NewGate(d.View, string(dir), config, gateFd); err != nil {
		return nil, err
	}
	if d.status, d.inherited[statusFd-3], err = os.Pipe(); err != nil {
		return nil, err
	}
	// A lazy dump ends by serving pages to one client. That client has already
	// left, so CRIU finishes by itself and never opens a port.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	_ = unix.Close(pair[1])
	d.inherited[pageServerFd-3] = os.NewFile(uintptr(pair[0]), "page server")
	if d.inherited[lockFd-3], err = lock(dir); err != nil {
		return nil, err
	}

	d.runc = exec.Command(runtime.Binary, "--root", runtime.Root, "--log", dir.file("runc.log"), "checkpoint",
		"--image-path", string(dir.Images()), "--leave-running", "--lazy-pages", "--status-fd", strconv.Itoa(statusFd), b.ID())
	d.runc.ExtraFiles = d.inherited
	d.runc.Stderr = &d.stderr
	d.runc.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	if err := d.View.Inside(d.runc.Start); err != nil {
		return nil, err
	}
	// Without it a dump that hangs cannot be killed, which is no reason to fail this one.
	_, _ = fmt.Fprint(d.inherited[lockFd-3], d.runc.Process.Pid)
	d.closeInherited()
	d.gate.AwaitArrival()
	return d, nil
}

// Foresee does the slow part of Abridge while the processes, given by their inner pids, still run.
func (d *Dump) Foresee(pids map[int]int) {
	d.Smaps.Foresee(pids)
	d.epolls.Foresee(string(d.dir), pids)
}

// Abridge spares CRIU what it would take long over in the frozen processes.
func (d *Dump) Abridge(pids map[int]int, tables proc.Tables) error {
	return errors.Join(d.Smaps.Abridge(pids), d.epolls.Vouch(d.View, tables))
}

// AllowOutsidePeers lets these Unix sockets be connected to another container's.
func (d *Dump) AllowOutsidePeers(inodes []uint32) error {
	var options []string
	for _, inode := range inodes {
		options = append(options, fmt.Sprintf("external unix[%d]", inode))
	}
	return AddOptions(d.bundle, options)
}

// GiveUpWith bounds the dump: once ctx has ended, it has dumpGrace to do the same.
func (d *Dump) GiveUpWith(ctx context.Context) {
	watched := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(watched)
		_ = AwaitDump(d.dir)
	})
	d.stopWatching = sync.OnceFunc(func() {
		if !stop() {
			<-watched
		}
	})
}

// Start returns as soon as the images are complete.
func (d *Dump) Start() error {
	options, err := os.ReadFile(d.bundle.File(configFile))
	if err != nil {
		return err
	}
	d.joinThreads()
	if err := d.gate.Open(options); err != nil {
		return cmp.Or(d.Wait(), err)
	}
	if n, _ := d.status.Read(make([]byte, 1)); n == 1 {
		return d.completeImages()
	}
	return cmp.Or(d.Wait(), errors.New("runc checkpoint ended without reporting its images"))
}

// Wait returns when CRIU has let go of the container. Until then it is not
// safely frozen again, so nothing may be committed earlier.
func (d *Dump) Wait() error {
	if d.runc == nil || d.runc.Process == nil || d.runc.ProcessState != nil {
		return nil
	}
	if err := d.runc.Wait(); err != nil {
		return WithLog(fmt.Errorf("runc checkpoint: %w: %s", err, lastLine(d.stderr.String())), d.dir.file(dumpLog))
	}
	return d.Confirm()
}

// Close waits for CRIU, releases the dump's descriptors and withdraws its options.
func (d *Dump) Close() {
	defer d.stopHastening()
	d.gate.Abandon()
	_ = d.Wait()
	if d.stopWatching != nil {
		d.stopWatching()
	}
	_ = os.Remove(d.bundle.File(configFile))
	d.closeInherited()
	_ = d.status.Close()
	if d.View != nil {
		close(d.View)
		d.View = nil
	}
}

func (d *Dump) closeInherited() {
	for _, file := range d.inherited {
		_ = file.Close()
	}
}

// AwaitDump returns once no dump runs in dir, not even one that an earlier
// process started. CRIU ends by freezing the container again, so a thaw must
// wait for it. A dump that outlasts dumpGrace is killed.
func AwaitDump(dir Dir) error {
	defer time.AfterFunc(dumpGrace, func() { killDump(dir) }).Stop()
	file, err := lock(dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return file.Close()
}

// killDump kills the process group that the lock file names. While the lock is
// held, that group exists, so its number is nobody else's.
func killDump(dir Dir) {
	text, _ := os.ReadFile(dir.file(dumpLock))
	if group, _ := strconv.Atoi(string(text)); group > 1 {
		_ = unix.Kill(-group, unix.SIGKILL)
	}
}

func lock(dir Dir) (*os.File, error) {
	file, err := os.OpenFile(dir.file(dumpLock), os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}

func (d *Dump) completeImages() error {
	images := d.dir.Images()
	if err := errors.Join(d.Complete(images), fixups.CompleteMasks(images), fixups.CheckContinue(images)); err != nil || !d.inPodNetwork {
		return err
	}
	return fixups.MarkNetworkExternal(images)
}
