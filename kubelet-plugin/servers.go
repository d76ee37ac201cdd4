package agent

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/containerd/ttrpc"
	"github.com/prometheus/client_golang/prometheus/collectors"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/transfer"
)

func (a *agent) serveShims(ctx context.Context) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(shimv1.AgentSocket), 0o700), os.RemoveAll(shimv1.AgentSocket)); err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", shimv1.AgentSocket)
	if err != nil {
		return err
	}
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	shimv1.RegisterAgentService(server, a)
	shimv1.RegisterStopService(server, a)
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(ctx, listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// servePeers listens before the API server has answered, since a frozen source
// may be waiting for this node's verdict.
func (a *agent) servePeers(ctx context.Context) error {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{Port: int(a.config.Port)})
	if err != nil {
		return err
	}
	server := transfer.NewServer(a.identity, callers{&a.targets, a.keeper})
	a.keeper.Register(server)
	context.AfterFunc(ctx, server.Stop)
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

func (a *agent) serveMetrics(ctx context.Context) error {
	metrics.Registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), selfTestPassed, attempts, sentBytes)
	server, err := metricsserver.NewServer(metricsserver.Options{BindAddress: a.config.MetricsAddress}, nil, nil)
	if server == nil {
		return err
	}
	return server.Start(ctx)
}

// ownNode returns this node's object, and its first InternalIP.
func (a *agent) ownNode(ctx context.Context) (*corev1.Node, netip.Addr, error) {
	var own corev1.Node
	if err := a.cluster.Client.Get(ctx, client.ObjectKey{Name: a.config.NodeName}, &own); err != nil {
		return nil, netip.Addr{}, err
	}
	for _, address := range own.Status.Addresses {
		if address.Type == corev1.NodeInternalIP {
			ip, err := netip.ParseAddr(address.Address)
			return &own, ip, err
		}
	}
	return nil, netip.Addr{}, errors.New("the node has no InternalIP")
}
