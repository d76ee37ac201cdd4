// Package supervisor is the init process of a lab machine, and the client that controls it.
//
// It treats a service as systemd does with Restart=always and KillMode=process: only the main
// process is signalled and restarted, and its children live on.
package supervisor

import (
	"fmt"
	"log"
	"net"
	"net/rpc"
	"os"
	"os/signal"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"syscall"
	"time"

	"drover.dev/drover/hack/lab/cgroup"
)

const (
	// Socket is where a machine's supervisor listens.
	Socket = "/var/supervisor.sock"
	// LogDir holds a file NAME.log for each service.
	LogDir = "/var/log"
	// Path is the search path of everything that runs on a machine.
	Path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/opt/kubernetes/bin"

	restartDelay = 500 * time.Millisecond
	stopTimeout  = 10 * time.Second
)

// Spec defines a service.
type Spec struct {
	Name    string
	Command []string
	Env     []string
	// InRootSlice puts its cgroup beside the slice of the others.
	InRootSlice bool
	// Revision stands for the files that the service reads at start: a new value restarts it.
	Revision string
}

// Status is the state of a service. It is zero for a service that was never defined.
type Status struct {
	Spec Spec
	// PID is the main process as the machine sees it, or 0 if none runs.
	PID int
}

type service struct {
	Status
	wanted bool
	exited chan struct{}
}

type supervisor struct {
	logDir string
	slice  []string

	mu       sync.Mutex
	services map[string]*service
}

// Serve runs services as clients ask, each in a cgroup below slice, and reaps every child and
// orphan of the process. It returns when the listener is closed.
func Serve(listener net.Listener, logDir string, slice []string) error {
	s := &supervisor{logDir: logDir, slice: slice, services: map[string]*service{}}
	server := rpc.NewServer()
	if err := server.RegisterName(protocol, handler{s}); err != nil {
		return err
	}
	children := make(chan os.Signal, 1)
	signal.Notify(children, syscall.SIGCHLD)
	defer close(children)
	defer signal.Stop(children)
	go func() {
		for range children {
			s.reap()
		}
	}()
	server.Accept(listener)
	return nil
}

func (s *supervisor) reap() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		for _, svc := range s.services {
			if svc.PID == pid {
				log.Printf("%s exited: status %d, %v", svc.Spec.Name, status.ExitStatus(), status.Signal())
				svc.PID = 0
				close(svc.exited)
				time.AfterFunc(restartDelay, func() { s.restart(svc) })
			}
		}
	}
}

func (s *supervisor) restart(svc *service) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !svc.wanted {
		return
	}
	if err := s.start(svc); err != nil {
		log.Print(err)
		time.AfterFunc(restartDelay, func() { s.restart(svc) })
	}
}

// apply, start and stop are called with mu held.
func (s *supervisor) apply(spec Spec) error {
	svc, known := s.services[spec.Name]
	if !known {
		svc = &service{}
		s.services[spec.Name] = svc
	}
	if !reflect.DeepEqual(svc.Spec, spec) {
		s.stop(svc)
		svc.Spec = spec
	}
	return s.start(svc)
}

func (s *supervisor) start(svc *service) error {
	svc.wanted = true
	if svc.PID != 0 {
		return nil
	}
	cgroups := cgroup.Below(s.slice, svc.Spec.Name+".service")
	if svc.Spec.InRootSlice {
		cgroups = cgroup.Below(cgroup.Below(s.slice, ".."), svc.Spec.Name+".service")
	}
	if err := cgroup.Create(cgroups); err != nil {
		return err
	}
	output, err := os.OpenFile(filepath.Join(s.logDir, svc.Spec.Name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer output.Close()
	command := cgroup.Command(cgroups, svc.Spec.Command...)
	pid, err := syscall.ForkExec(command[0], command, &syscall.ProcAttr{
		Dir:   "/",
		Env:   slices.Concat([]string{Path}, svc.Spec.Env),
		Files: []uintptr{os.Stdin.Fd(), output.Fd(), output.Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return fmt.Errorf("start %s: %w", svc.Spec.Name, err)
	}
	svc.PID, svc.exited = pid, make(chan struct{})
	return nil
}

func (s *supervisor) stop(svc *service) {
	svc.wanted = false
	if !s.end(svc, syscall.SIGTERM) {
		s.end(svc, syscall.SIGKILL)
	}
}

// end signals the main process and reports whether it exited in time. It releases mu while it waits.
func (s *supervisor) end(svc *service, sig syscall.Signal) bool {
	if svc.PID == 0 {
		return true
	}
	_ = syscall.Kill(svc.PID, sig) // It is our child and not yet reaped, so it exists.
	exited := svc.exited
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-exited:
		return true
	case <-time.After(stopTimeout):
		return false
	}
}
