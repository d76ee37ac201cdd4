// Package agent is a node's side of migrations. It inspects pods, moves their
// state, and with its peer decides where a program runs; the controller only asks.
package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/criu/fixups"
	"drover.dev/drover/checkpoint/proc/priority"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/kubelet-plugin/addresses"
	"drover.dev/drover/kubelet-plugin/attempt"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/kubelet-plugin/dispatch"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/health"
	"drover.dev/drover/kubelet-plugin/hooks"
	"drover.dev/drover/kubelet-plugin/machine"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/kubelet-plugin/probe"
	"drover.dev/drover/kubelet-plugin/source"
	"drover.dev/drover/kubelet-plugin/target"
	"drover.dev/drover/network/responder"
	"drover.dev/drover/transfer"
)

// agent wires a node's parts together.
type agent struct {
	config     Config
	cluster    *cluster.Cluster
	journal    *journal.Journal
	machine    *machine.Machine
	host       attempt.Host
	dispatcher *dispatch.Dispatcher
}

// stopPatience bounds the wait for attempts to end. The journal has what is left.
const stopPatience = 10 * time.Second

// Run serves until stopping ends. It then undoes the attempts that have not
// committed, since nobody would answer their pods' probes.
func Run(stopping context.Context, config Config) error {
	systemd, err := health.TakeSystemd()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(config.StateDir, 0o700); err != nil {
		return err
	}
	presence, err := guard.Announce(config.StateDir)
	if err != nil {
		return err
	}
	defer func() { _ = presence.Close() }()
	watchdog := &guard.Watchdog{}
	if config.GuardArgs != nil {
		go guard.Keep(context.WithoutCancel(stopping), config.GuardArgs, watchdog)
	}
	a, err := newAgent(stopping, config, watchdog)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.WithoutCancel(stopping))
	defer stop()
	context.AfterFunc(stopping, func() {
		time.AfterFunc(stopPatience, stop)
		a.host.Busy.Take()
		stop()
	})
	group, ctx := errgroup.WithContext(ctx)
	if err := a.recover(ctx); err != nil {
		return err
	}
	a.serve(ctx, group, func(role attempt.Role, m *v1alpha1.PodMigration) { a.dispatcher.Observe(ctx, role, m) })
	group.Go(func() error { return publish(ctx, a.machine, a.config.Port) })
	group.Go(func() error { return errors.Join(hooks.Deletions{Cluster: a.cluster}.Follow(ctx), a.probePods(ctx)) })
	group.Go(func() error { return a.machine.Addresses.Run(ctx) })
	group.Go(func() error { return a.cluster.AskForStandbys(ctx) })
	group.Go(func() error { return a.serveMetrics(ctx) })
	// An agent whose journal hangs can neither commit nor undo.
	group.Go(func() error { return systemd.Serve(ctx, func() { _, _ = a.journal.All() }) })
	return ignoreCancellation(group.Wait())
}

// serve starts all that attempts rely on.
func (a *agent) serve(ctx context.Context, group *errgroup.Group, observe func(attempt.Role, *v1alpha1.PodMigration)) {
	group.Go(func() error { return a.cluster.Watch(ctx, observe) })
	group.Go(func() error { return a.serveShims(ctx) })
	group.Go(func() error { return a.servePeers(ctx) })
	group.Go(func() error { return a.machine.Keeper.Run(ctx) })
	group.Go(func() error {
		return a.cluster.Await(ctx, func() bool { a.machine.Keeper.PodsChanged(ctx); return false })
	})
}

func ignoreCancellation(err error) error {
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

func (a *agent) probePods(ctx context.Context) error {
	probes := &probe.Probes{API: a.cluster.API(), Events: a.cluster.Events, Paused: a.cluster.MayBeFrozen}
	return a.cluster.FollowPods(ctx, func(pod *corev1.Pod) { probes.Changed(ctx, pod) }, probes.Gone)
}

func newAgent(stopping context.Context, config Config, watchdog *guard.Watchdog) (*agent, error) {
	credentials, err := clientcmd.BuildConfigFromFlags("", config.Kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("read the kubelet's kubeconfig (--kubeconfig): %w", err)
	}
	credentials.QPS, credentials.Burst = 50, 100
	if err := errors.Join(os.MkdirAll(config.StagingDir, 0o700), fixups.LayYard(fixups.Yard)); err != nil {
		return nil, err
	}
	a := &agent{config: config}
	parts := machine.Parts{
		Name: config.NodeName, StagingDir: config.StagingDir, Limits: config.Limits,
		Kubelet:  node.Kubelet{Root: config.KubeletRoot, Node: config.NodeName, Credentials: credentials},
		Prover:   &machine.Prover{Dir: filepath.Join(config.StagingDir, "self-test"), Only: config.Tracking},
		Priority: &priority.Board{Note: layout.Priorities, Limit: attempt.StepPatience},
	}
	// The journal's lock comes first: it keeps an agent and a guard apart.
	if a.journal, err = journal.Open(filepath.Join(config.StateDir, "journal.db")); err != nil {
		return nil, err
	}
	if parts.Identity, err = transfer.LoadIdentity(filepath.Join(config.StateDir, "key.pem")); err != nil {
		return nil, err
	}
	if a.cluster, err = cluster.New(credentials, config.NodeName); err != nil {
		return nil, err
	}
	if parts.Runtime, err = node.NewRuntime(config.ContainerdSocket, config.ContainerdState, config.KubeletRoot); err != nil {
		return nil, err
	}
	if parts.Responder, err = responder.New(parts.Kubelet.Pid); err != nil {
		return nil, fmt.Errorf("start the probe responder: %w", err)
	}
	parts.API = a.cluster.API()
	parts.Keeper = connections.NewKeeper(config.NodeName, parts.API, a.cluster.MigrationNodes, parts.Identity, parts.Responder, parts.Runtime.PodNetworks())
	parts.Addresses = addresses.NewKeeper(a.cluster, parts.Runtime)
	a.machine = machine.New(parts)
	a.host = attempt.Host{Node: config.NodeName, Journal: a.journal, Watchdog: watchdog, Stopping: stopping, Ended: a.noteEnd, Busy: attempt.NewLock()}
	a.dispatcher = &dispatch.Dispatcher{
		Cluster: a.cluster, Journal: a.journal, Handoff: hooks.Handoff,
		Source: source.Source{Host: a.host, Machine: a.machine}, Target: target.New(a.host, a.machine),
	}
	return a, nil
}

// recover takes up the attempts in the journal.
func (a *agent) recover(ctx context.Context) error {
	records, err := a.journal.All()
	if err != nil {
		return err
	}
	if err := a.machine.Priority.Recover(); err != nil {
		log.FromContext(ctx).Error(err, "Failed to put back the CPU limits and weights of an interrupted pause")
	}
	a.machine.RemoveSpares(ctx)
	var pods []string
	for _, record := range records {
		pods = append(pods, string(record.Pod.UID))
	}
	if err := a.machine.Responder.Reconcile(pods); err != nil {
		return err
	}
	a.dispatcher.Recover(ctx, records)
	return nil
}
