package agent

import (
	"context"
	"crypto/ed25519"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint"
	"drover.dev/drover/kubelet-plugin/commit"
	"drover.dev/drover/kubelet-plugin/guard"
	"drover.dev/drover/kubelet-plugin/journal"
	"drover.dev/drover/network"
	agentv1 "drover.dev/drover/proto/agent/v1"
	shimv1 "drover.dev/drover/proto/shim/v1"
	"drover.dev/drover/transfer"
)

// targets implements transfer.Receivers.
type targets struct {
	mu  sync.Mutex
	all map[journal.Attempt]knownTarget
}

// knownTarget copies what lookups need, so that they never wait for a step.
type knownTarget struct {
	*target
	pod       types.UID
	sourceKey ed25519.PublicKey
}

func (t knownTarget) SourceKey() ed25519.PublicKey { return t.sourceKey }

func (ts *targets) add(t *target, record journal.Record) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.all == nil {
		ts.all = map[journal.Attempt]knownTarget{}
	}
	ts.all[record.Attempt] = knownTarget{t, record.Pod.UID, record.Peer.Key}
}

func (ts *targets) remove(attempt journal.Attempt) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	delete(ts.all, attempt)
}

func (ts *targets) find(matches func(knownTarget) bool) (knownTarget, bool) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for _, t := range ts.all {
		if matches(t) {
			return t, true
		}
	}
	return knownTarget{}, false
}

func (ts *targets) Expects(key ed25519.PublicKey) bool {
	_, found := ts.find(func(t knownTarget) bool { return t.sourceKey.Equal(key) })
	return found
}

func (ts *targets) Find(attempt *agentv1.Attempt) (transfer.Receiver, bool) {
	return ts.find(func(t knownTarget) bool {
		return string(t.attempt.UID) == attempt.GetMigrationUid() && t.attempt.Number == attempt.GetNumber()
	})
}

// accepting returns an error unless the replacement can take state. The caller
// holds t.receiving.
func (t *target) accepting() error {
	if record := t.snapshot(); record.Problem != nil {
		return record.Problem
	} else if record.Target != commit.TargetWaiting || t.staging == nil && t.spool == nil {
		return errors.New("the replacement is not parked")
	}
	return nil
}

func (t *target) Begin(_ context.Context, request *agentv1.BeginRequest) (*agentv1.BeginResponse, error) {
	t.receiving.RLock()
	defer t.receiving.RUnlock()
	if err := t.accepting(); err != nil {
		return nil, err
	}
	pod := t.snapshot().Pod.Network()
	bound, err := parseAddresses(request.GetBoundAddresses())
	if err != nil {
		return nil, err
	}
	if len(bound) > 0 {
		if err := network.AdoptAddresses(pod, bound); err != nil {
			return nil, v1alpha1.ProblemOf(err, v1alpha1.ReasonNodeError)
		}
	}
	if err := t.acceptSetup(request.GetNetworkSetup()); err != nil {
		return nil, err
	}
	response := &agentv1.BeginResponse{}
	for _, address := range pod.Addrs {
		response.Addresses = append(response.Addresses, address.String())
	}
	return response, nil
}

func (t *target) Receive(ctx context.Context, part *agentv1.Part, r io.Reader) error {
	t.receiving.RLock()
	defer t.receiving.RUnlock()
	if err := t.accepting(); err != nil {
		return err
	}
	staged := checkpoint.Part{Name: part.GetName()}
	for kind, wire := range partKinds {
		if wire == part.GetKind() {
			staged.Kind = kind
		}
	}
	return t.receiveWithinBudget(ctx, staged, r)
}

// Launch implements transfer.Receiver. A restore that it leaves alone starts inside the pause.
func (t *target) Launch(ctx context.Context, stdio map[string][]byte) error {
	t.receiving.Lock()
	defer t.receiving.Unlock()
	if err := t.accepting(); err != nil || t.spool != nil {
		return err
	}
	if err := t.staging.ReadyMounts(); err != nil {
		// The files have changed since they were surveyed. The last pass will agree with itself.
		log.FromContext(t.lifetime).Info("The restore starts inside the pause", "cause", err)
		return nil
	}
	pod := t.snapshot().Pod
	request := &shimv1.LaunchRequest{Stdio: map[string][]byte{}}
	for _, c := range pod.Containers {
		request.Stdio[c.Bundle.ID()] = stdio[c.Name]
	}
	if err := callShim(ctx, pod, shimv1.PodService.Launch, request); err != nil {
		return v1alpha1.Problemf(v1alpha1.ReasonRestoreFailed, "%s", status.Convert(err).Message())
	}
	return nil
}

func (t *target) Restore(context.Context) error {
	t.receiving.Lock()
	defer t.receiving.Unlock()
	if err := t.accepting(); err != nil {
		return err
	}
	if t.spool != nil {
		return t.seal()
	}
	pod := t.snapshot().Pod
	request := &shimv1.RestoreRequest{}
	for _, c := range pod.Containers {
		request.ContainerIds = append(request.ContainerIds, c.Bundle.ID())
	}
	t.arrivedAt = time.Now()
	t.step(commit.Arrived, nil)
	// The source has the same limit, but may be gone.
	limit := stepPatience
	if m := t.attempt.Latest(); m != nil && m.Status.Source != nil {
		limit = criuAllowance(*m.Status.Source)
	}
	defer t.steps.Watch(guard.Step{Name: "restore", Limit: limit, GiveUp: func() {
		t.step(commit.TargetGivesUp, v1alpha1.Problemf(v1alpha1.ReasonRestoreFailed, "the restore did not end within %s", limit))
	}})()
	restore := func() error { return callShim(t.undecided, pod, shimv1.PodService.Restore, request) }
	if err := t.staging.WithOpenFiles(t.lifetime, restore); err != nil {
		t.step(commit.TargetGivesUp, v1alpha1.Problemf(v1alpha1.ReasonRestoreFailed, "%s", status.Convert(err).Message()))
	} else {
		t.step(commit.Restored, nil)
		time.AfterFunc(goPatience, func() {
			if t.undecided.Err() == nil {
				t.keep()
			}
		})
	}
	if problem := t.snapshot().Problem; problem != nil {
		return problem
	}
	return nil
}

func (t *target) Ask() (transfer.Verdict, bool) {
	if t.snapshot().Target == commit.TargetHeld && t.copyLost() {
		t.step(commit.TargetGivesUp, v1alpha1.Problemf(v1alpha1.ReasonReplacementLost, "the replacement was stopped just before the commit"))
	}
	verdict, err := t.verdict()
	return verdict, err == nil
}

func (t *target) Commit(context.Context) (transfer.Verdict, error) {
	if verdict, decided := t.Ask(); decided {
		return verdict, nil
	}
	t.step(commit.HeardGo, v1alpha1.Problemf(v1alpha1.ReasonTransferFailed, "the source committed before the restore"))
	return t.verdict()
}

// copyLost is the last look before the only other copy is given up.
func (t *target) copyLost() bool {
	pod := t.snapshot().Pod
	// After a restart the cache may still be empty.
	if object := t.cluster.Pod(pod.Namespace, pod.Name, pod.UID); object == nil && !t.recovered || object != nil && object.DeletionTimestamp != nil {
		return true
	}
	for _, c := range pod.Checkpoint().Containers {
		cgroup, err := c.Cgroup()
		if err != nil {
			return true
		}
		if frozen, _ := cgroup.Frozen(); !frozen {
			return true
		}
	}
	return false
}

func (t *target) Abort(_ context.Context, cause *v1alpha1.Problem) (transfer.Verdict, error) {
	t.step(commit.TargetGivesUp, cause)
	return t.verdict()
}
