// Package agent is a node's side of migrations. It inspects pods, moves their
// state, and with its peer decides where a program runs; the controller only asks.
package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/selftest"
	"drover.dev/drover/kubelet-plugin/cluster"
	"drover.dev/drover/kubelet-plugin/connections"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/health"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/kubelet-plugin/node"
	"drover.dev/drover/kubelet-plugin/retry"
	"drover.dev/drover/network"
	"drover.dev/drover/transfer"
)

type agent struct {
	config    Config
	cluster   *cluster.Cluster
	runtime   *node.Runtime
	kubelet   node.Kubelet
	journal   *journal.Journal
	identity  *transfer.Identity
	responder *network.Responder
	keeper    *connections.Keeper
	targets   targets
	allowances
	// proof is nil until the self-test has passed.
	proof   atomic.Pointer[selftest.Result]
	proving sync.Mutex

	watchdog *guard.Watchdog
	// working holds a key for each attempt that has a goroutine.
	working sync.Map
	// stopping ends when the agent is told to stop. It then waits for moving, which
	// each attempt holds shared while it has its pod in hand.
	stopping context.Context
	moving   sync.RWMutex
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
	a, err := newAgent(config)
	if err != nil {
		return err
	}
	a.stopping, a.watchdog = stopping, watchdog
	ctx, stop := context.WithCancel(context.WithoutCancel(stopping))
	defer stop()
	context.AfterFunc(stopping, func() {
		time.AfterFunc(stopPatience, stop)
		a.moving.Lock()
		stop()
	})
	group, ctx := errgroup.WithContext(ctx)
	if err := a.recover(ctx); err != nil {
		return err
	}
	a.serve(ctx, group, func(role cluster.Role, m *v1alpha1.PodMigration) { a.observe(ctx, role, m) })
	group.Go(func() error { return a.publish(ctx) })
	group.Go(func() error { return errors.Join(a.followDeletions(ctx), a.probePods(ctx)) })
	group.Go(func() error { return a.serveMetrics(ctx) })
	// An agent whose journal hangs can neither commit nor undo.
	group.Go(func() error { return systemd.Serve(ctx, func() { _, _ = a.journal.All() }) })
	return ignoreCancellation(group.Wait())
}

// serve starts all that attempts rely on.
func (a *agent) serve(ctx context.Context, group *errgroup.Group, observe func(cluster.Role, *v1alpha1.PodMigration)) {
	group.Go(func() error { return a.cluster.Watch(ctx, observe) })
	group.Go(func() error { return a.serveShims(ctx) })
	group.Go(func() error { return a.servePeers(ctx) })
	group.Go(func() error { return a.keeper.Run(ctx) })
	group.Go(func() error { return a.followPods(ctx) })
}

func ignoreCancellation(err error) error {
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

func newAgent(config Config) (*agent, error) {
	credentials, err := clientcmd.BuildConfigFromFlags("", config.Kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("read the kubelet's kubeconfig (--kubeconfig): %w", err)
	}
	credentials.QPS, credentials.Burst = 50, 100
	if err := errors.Join(os.MkdirAll(config.StagingDir, 0o700), criu.LayYard(criu.Yard)); err != nil {
		return nil, err
	}
	a := &agent{config: config, kubelet: node.Kubelet{Root: config.KubeletRoot, Node: config.NodeName, Credentials: credentials}}
	// The journal's lock comes first: it keeps an agent and a guard apart.
	if a.journal, err = journal.Open(filepath.Join(config.StateDir, "journal.db")); err != nil {
		return nil, err
	}
	if a.identity, err = transfer.LoadIdentity(filepath.Join(config.StateDir, "key.pem")); err != nil {
		return nil, err
	}
	if a.cluster, err = cluster.New(credentials, config.NodeName); err != nil {
		return nil, err
	}
	if a.runtime, err = node.NewRuntime(config.ContainerdSocket, config.ContainerdState, config.KubeletRoot); err != nil {
		return nil, err
	}
	if a.responder, err = network.NewResponder(a.kubelet.Pid); err != nil {
		return nil, fmt.Errorf("start the probe responder: %w", err)
	}
	a.allowances = newAllowances(config, node.NewGauge(a.kubelet, a.runtime, config.StagingDir))
	a.keeper = connections.NewKeeper(config.NodeName, a.cluster.Client, a.identity, a.responder, a.runtime.PodNetworks())
	return a, nil
}

// recover takes up the attempts in the journal. All else that an attempt leaves
// on a node is made after its record and removed before it.
func (a *agent) recover(ctx context.Context) error {
	records, err := a.journal.All()
	if err != nil {
		return err
	}
	var pods []string
	for _, record := range records {
		pods = append(pods, string(record.Pod.UID))
	}
	if err := a.responder.Reconcile(pods); err != nil {
		return err
	}
	for _, record := range records {
		attempt := cluster.Attempt{
			Cluster: a.cluster, Role: cluster.Source, UID: record.Attempt.Migration, Number: record.Attempt.Number,
			Name: types.NamespacedName{Namespace: record.Pod.Namespace, Name: record.Migration},
		}
		takeUp := a.recoverSource
		if record.Target != "" {
			attempt.Role, takeUp = cluster.Target, a.recoverTarget
		}
		a.work(ctx, attempt, func(ctx context.Context) { takeUp(ctx, attempt, record) })
	}
	return nil
}

// observe starts work on an attempt that asks something of this node.
func (a *agent) observe(ctx context.Context, role cluster.Role, m *v1alpha1.PodMigration) {
	status := m.Status
	if status.Phase.Final() || status.Phase == v1alpha1.PhasePending || status.Attempt == 0 {
		return
	}
	attempt := cluster.Attempt{Cluster: a.cluster, Role: role, Name: client.ObjectKeyFromObject(m), UID: m.UID, Number: status.Attempt}
	var serve func(context.Context, cluster.Attempt)
	switch {
	case role == cluster.Source && status.Strategy == v1alpha1.StrategyLive && status.Checkpoint == nil:
		serve = a.serveSource
	case role == cluster.Source && status.HandoffPeerIP != "":
		serve = a.serveHandoff
	case role == cluster.Target && status.Strategy == v1alpha1.StrategyLive && status.TargetPodUID != "":
		serve = a.serveTarget
	default:
		return
	}
	a.work(ctx, attempt, func(ctx context.Context) { serve(ctx, attempt) })
}

// work runs serve once for an attempt, and forgets the attempt when it is over.
func (a *agent) work(ctx context.Context, attempt cluster.Attempt, serve func(context.Context)) {
	if _, started := a.working.LoadOrStore(attempt, struct{}{}); started {
		return
	}
	logger := log.FromContext(ctx).WithValues("migration", attempt.Name.String(), "attempt", attempt.Number, "role", attempt.Role)
	ctx = log.IntoContext(ctx, logger)
	go func() {
		serve(ctx)
		if attempt.AwaitOver(ctx) != nil {
			return
		}
		a.targets.remove(keyOf(attempt))
		_ = retry.Forever(ctx, "forget the attempt", func() error { return a.journal.Delete(keyOf(attempt)) })
		a.working.Delete(attempt)
	}()
}

func (a *agent) restarted() *v1alpha1.Problem {
	return v1alpha1.Problemf(v1alpha1.ReasonAgentRestarted, "the agent on %s was stopped or restarted", a.config.NodeName)
}

func keyOf(attempt cluster.Attempt) journal.Attempt {
	return journal.Attempt{Migration: attempt.UID, Number: attempt.Number}
}

// stagingDir is an attempt's folder on either node.
func (a *agent) stagingDir(attempt journal.Attempt) string {
	return filepath.Join(a.config.StagingDir, attempt.String())
}

// peer reads what another node's agent has published.
func (a *agent) peer(ctx context.Context, name string) (transfer.Peer, error) {
	published, err := a.publishedNode(ctx, name)
	return peerOf(published), err
}

func (a *agent) publishedNode(ctx context.Context, name string) (*v1alpha1.MigrationNode, error) {
	published := &v1alpha1.MigrationNode{}
	return published, a.cluster.Client.Get(ctx, client.ObjectKey{Name: name}, published)
}

func peerOf(published *v1alpha1.MigrationNode) transfer.Peer {
	return transfer.Peer{Address: published.Status.Address, Key: published.Status.PublicKey}
}
