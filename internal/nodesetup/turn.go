package nodesetup

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// turnKey names the ConfigMap that says which node may restart its containerd. It is no Lease, since a node's
// credentials reach only the node's own.
var turnKey = client.ObjectKey{Namespace: "drover-system", Name: "drover-installer-turn"}

const (
	holderKey = "node"
	expiryKey = "until"
	// turnLength outlasts a restart and its undoing, with room for clocks that differ.
	turnLength = 10 * time.Minute
)

// turn is a node's right to restart its containerd, which one node has at a time.
type turn struct {
	api  client.Client
	node string
	say  func(format string, args ...any)
}

// await reports false for a cluster that has no Drover yet, and so no turns.
func (t turn) await(ctx context.Context) (held bool, err error) {
	var told string
	asked := false
	backoff := wait.Backoff{Duration: 200 * time.Millisecond, Factor: 1.5, Jitter: 1, Steps: 10}
	err = backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		err := t.take(ctx)
		// Later such answers come from an API server that is starting, as on the node whose turn it is.
		if held = err == nil; held || !asked && clusterLacksDrover(err) {
			return true, nil
		}
		if asked = true; !apierrors.IsConflict(err) && err.Error() != told {
			told = err.Error()
			t.say("Waiting to restart containerd: %s.", told)
		}
		return false, nil
	})
	return held, err
}

func (t turn) take(ctx context.Context) error {
	var shared corev1.ConfigMap
	if err := t.api.Get(ctx, turnKey, &shared); err != nil {
		return err
	}
	if holder := shared.Data[holderKey]; holder != "" && holder != t.node {
		if until, err := time.Parse(time.RFC3339, shared.Data[expiryKey]); err != nil {
			return fmt.Errorf("it is the turn of node %s; if that is gone for good, remove the data of ConfigMap %s", holder, turnKey)
		} else if time.Now().Before(until) {
			return fmt.Errorf("it is the turn of node %s, until %s at the latest", holder, shared.Data[expiryKey])
		}
	}
	var own corev1.Node
	if err := t.api.Get(ctx, client.ObjectKey{Name: t.node}, &own); err != nil {
		return err
	}
	shared.Data = map[string]string{holderKey: t.node}
	// If a server does not come back, the next one's restart could cost etcd its quorum.
	if !metav1.HasLabel(own.ObjectMeta, "node-role.kubernetes.io/control-plane") && !metav1.HasLabel(own.ObjectMeta, "node-role.kubernetes.io/etcd") {
		shared.Data[expiryKey] = time.Now().Add(turnLength).UTC().Format(time.RFC3339)
	}
	return t.api.Update(ctx, &shared)
}

// end gives the turn up, also one that an earlier run left. With held it waits for the API server, which k3s restarts too.
func (t turn) end(ctx context.Context, held bool) error {
	_, err := awaitStart(ctx, startTimeout, func(ctx context.Context) (shared corev1.ConfigMap, err error) {
		if err = t.api.Get(ctx, turnKey, &shared); !held && clusterLacksDrover(err) {
			return shared, nil
		} else if err != nil || shared.Data[holderKey] != t.node {
			return shared, err
		}
		shared.Data = nil
		return shared, t.api.Update(ctx, &shared)
	})
	if err != nil {
		return fmt.Errorf("let the next node restart its containerd: %w", err)
	}
	return nil
}
