package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/workload"
)

const (
	containerName = "bench"
	// A node's /tmp is in memory.
	exportFile = "/tmp/bench-export.tar"
	criuFile   = "/tmp/bench-criu.conf"
	// CRIU's network lock is slow, and connections are dropped as they are by Drover.
	criuOptions = "network-lock skip\ntcp-close\nskip-in-flight\n"
)

type podmanSubject struct {
	workload.Route
	// location is where the client looks for Redis.
	location atomic.Pointer[cluster.Machine]
}

func startPodman(ctx context.Context, lab *cluster.Lab, _ variant) (subject, error) {
	p := &podmanSubject{Route: workload.RouteIn(lab)}
	p.location.Store(p.Source)
	// A killed benchmark may have left its container.
	if err := p.remove(ctx); err != nil {
		return nil, err
	}
	// On the node's own network, Podman has none to tear down and set up in the pause.
	_, err := p.Source.Run(ctx, "podman", "run", "--detach", "--name", containerName, "--pull=never",
		"--network=host", "--annotation=org.criu.config="+criuFile, benchImage)
	return p, err
}

func preparePodman(ctx context.Context, node *cluster.Machine) error {
	archive, err := os.Open(benchArchive)
	if err != nil {
		return err
	}
	defer archive.Close()
	load := node.Command(ctx, "podman", "load", "--quiet")
	load.Stdin = archive
	if _, err := cluster.Output(load); err != nil {
		return fmt.Errorf("podman load on %s: %w", node.Name, err)
	}
	return os.WriteFile(node.Path(criuFile), []byte(criuOptions), 0o644)
}

func (p *podmanSubject) redis() workload.Redis {
	return func(ctx context.Context) (net.Conn, error) {
		return p.Client.DialContext(ctx, "tcp", net.JoinHostPort(p.location.Load().IPs[0].String(), workload.Port))
	}
}

func (p *podmanSubject) move(ctx context.Context, s *sample) error {
	// --keep spares Podman from deleting its images before the next step can begin.
	_, err := p.Source.Run(ctx, "podman", "container", "checkpoint", "--keep", "--compress=none", "--ignore-volumes",
		"--export="+exportFile, containerName)
	if err != nil {
		return err
	}
	p.location.Store(p.Target)
	exported := time.Now()
	if err := p.copyExport(ctx); err != nil {
		return fmt.Errorf("copy the checkpoint: %w", err)
	}
	s.transit = time.Since(exported)
	// All nodes share one machine's memory, so the source's archive goes meanwhile.
	var group errgroup.Group
	group.Go(func() error { return os.Remove(p.Source.Path(exportFile)) })
	_, err = p.Target.Run(ctx, "podman", "container", "restore", "--keep", "--ignore-volumes", "--import="+exportFile)
	return errors.Join(err, group.Wait())
}

// copyExport sends the archive across the nodes' network, over plain TCP with no copy in user space.
func (p *podmanSubject) copyExport(ctx context.Context) error {
	var listener net.Listener
	err := p.Target.InNetwork(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(p.Target.IPs[0], 0).String())
		return err
	})
	if err != nil {
		return err
	}
	defer listener.Close()
	sender, err := p.Source.DialContext(ctx, "tcp", listener.Addr().String())
	if err != nil {
		return err
	}
	defer sender.Close()
	receiver, err := listener.Accept()
	if err != nil {
		return err
	}
	var group errgroup.Group
	group.Go(func() error {
		defer sender.Close()
		file, err := os.Open(p.Source.Path(exportFile))
		if err != nil {
			return err
		}
		_, err = io.Copy(sender, file)
		return errors.Join(err, file.Close())
	})
	group.Go(func() error {
		defer receiver.Close()
		file, err := os.Create(p.Target.Path(exportFile))
		if err != nil {
			return err
		}
		_, err = file.ReadFrom(receiver)
		return errors.Join(err, file.Close())
	})
	return group.Wait()
}

func (p *podmanSubject) output(ctx context.Context) (string, error) {
	return p.Target.Run(ctx, "podman", "logs", containerName)
}

func (p *podmanSubject) remove(ctx context.Context) error {
	var errs []error
	for _, node := range []*cluster.Machine{p.Source, p.Target} {
		_, err := node.Run(ctx, "podman", "rm", "--force", "--ignore", "--time=0", containerName)
		errs = append(errs, err, os.RemoveAll(node.Path(exportFile)))
	}
	return errors.Join(errs...)
}
