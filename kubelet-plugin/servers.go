package agent

import (
	"context"
	"crypto/ed25519"
	"errors"
	"net"
	"os"
	"path/filepath"

	"github.com/containerd/ttrpc"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/kubelet-plugin/hooks"
	"drover.dev/drover/kubelet-plugin/target"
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
	shimv1.RegisterStopService(server, hooks.Deletions{Cluster: a.cluster})
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.Serve(ctx, listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// Plan implements shimv1.AgentService.
func (a *agent) Plan(ctx context.Context, request *shimv1.PlanRequest) (*shimv1.PlanResponse, error) {
	return a.dispatcher.Target.Plan(ctx, a.cluster.API(), request)
}

// callers lets every node's agent connect, since any may move a pod that has a peer here.
type callers struct {
	*target.Target
	keeper *connections.Keeper
}

func (c callers) Expects(key ed25519.PublicKey) bool {
	return c.Target.Expects(key) || c.keeper.Knows(key)
}

// servePeers listens before the API server has answered, since a frozen source
// may be waiting for this node's verdict.
func (a *agent) servePeers(ctx context.Context) error {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{Port: int(a.config.Port)})
	if err != nil {
		return err
	}
	server := transfer.NewServer(a.machine.Identity, callers{a.dispatcher.Target, a.machine.Keeper})
	a.machine.Keeper.Register(server)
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
