package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/kubelet-plugin/orders"
	"drover.dev/drover/kubelet-plugin/retry"
)

// requestTimeout keeps one lost request from holding up a retry.
const requestTimeout = 10 * time.Second

// Attempt is this node's part in one attempt of a PodMigration.
type Attempt struct {
	Cluster *Cluster
	Role    Role
	Name    types.NamespacedName
	UID     types.UID
	Number  int32
}

// Latest returns the cached PodMigration, whatever its phase and attempt, or nil.
func (a Attempt) Latest() *v1alpha1.PodMigration {
	m := &v1alpha1.PodMigration{}
	if !a.Cluster.cached(a.Role, a.Name, m) || m.UID != a.UID {
		return nil
	}
	return m
}

// Current returns the cached PodMigration, or nil if the attempt is over.
func (a Attempt) Current() *v1alpha1.PodMigration {
	if m := a.Latest(); m != nil && a.running(m) {
		return m
	}
	return nil
}

func (a Attempt) running(m *v1alpha1.PodMigration) bool {
	return m.UID == a.UID && orders.Running(m, a.Number)
}

// Await waits until the condition holds, and returns the PodMigration. It
// returns nil if the attempt or ctx ends first.
func (a Attempt) Await(ctx context.Context, condition func(*v1alpha1.PodMigration) bool) *v1alpha1.PodMigration {
	var m *v1alpha1.PodMigration
	if a.Cluster.Await(ctx, func() bool { m = a.Current(); return m == nil || condition(m) }) != nil {
		return nil
	}
	return m
}

// AwaitOver returns nil once the API server itself says that the attempt is over.
func (a Attempt) AwaitOver(ctx context.Context) error {
	return retry.Forever(ctx, "confirm that the attempt is over", func() error {
		a.Await(ctx, func(*v1alpha1.PodMigration) bool { return false })
		return a.confirmOver(ctx)
	})
}

// Over reports whether the API server itself says so now. An empty cache does not.
func (a Attempt) Over(ctx context.Context) bool { return a.confirmOver(ctx) == nil }

func (a Attempt) confirmOver(ctx context.Context) error {
	m, err := a.Fetch(ctx)
	if m != nil && a.running(m) {
		return errRunning
	}
	return err
}

// Fetch reads the PodMigration from the API server itself, or returns nil if it is gone.
func (a Attempt) Fetch(ctx context.Context) (*v1alpha1.PodMigration, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	m := &v1alpha1.PodMigration{}
	if err := a.Cluster.Client.Get(ctx, a.Name, m); err != nil || m.UID != a.UID {
		return nil, client.IgnoreNotFound(err)
	}
	return m, nil
}

var errRunning = errors.New("the attempt is still running")

// Report is one of the two agents' reports.
type Report interface {
	v1alpha1.SourceReport | v1alpha1.TargetReport
}

// Publish replaces this node's report. It tries until that is done, or the
// attempt or ctx is over.
func Publish[R Report](ctx context.Context, a Attempt, report R) {
	_ = retry.Forever(ctx, "publish a report", func() error {
		err := PublishOnce(ctx, a, report)
		if err != nil && a.confirmOver(ctx) == nil {
			return nil
		}
		return err
	})
}

// PublishOnce replaces this node's report, unless the attempt has passed.
func PublishOnce[R Report](ctx context.Context, a Attempt, report R) error {
	return a.patch(ctx, operation{"test", "/status/attempt", a.Number}, operation{"add", "/status/" + string(a.Role), report})
}

// AmendEndedSessions changes that count in the source's report. It works also once a sequential move has gone on to its next attempt.
func (a Attempt) AmendEndedSessions(ctx context.Context, count int32) error {
	return a.patch(ctx, operation{"test", "/status/source/attempt", a.Number}, operation{"add", "/status/source/endedSessions", count})
}

type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value"`
}

func (a Attempt) patch(ctx context.Context, condition, change operation) error {
	patch, err := json.Marshal([]operation{{"test", "/metadata/uid", a.UID}, condition, change})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	m := &v1alpha1.PodMigration{}
	m.Namespace, m.Name = a.Name.Namespace, a.Name.Name
	return a.Cluster.Client.Status().Patch(ctx, m, client.RawPatch(types.JSONPatchType, patch))
}
