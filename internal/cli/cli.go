// Package cli is what the commands of kubectl drover do.
package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/paged"
)

const (
	maxTimeout = 24 * time.Hour
	// cleanupTimeout bounds a request that an interrupt must not cut short.
	cleanupTimeout = 15 * time.Second
)

// NewClient returns a client for pods and Drover's resources.
func NewClient(config *rest.Config) (client.WithWatch, error) {
	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), policyv1.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return nil, err
	}
	config.QPS, config.Burst = 100, 100
	api, err := client.NewWithWatch(config, client.Options{Scheme: scheme})
	return paged.Client(api), err
}

// Request is how the user wants a pod moved.
type Request struct {
	TargetNode string
	// Strategy is matched without regard to case.
	Strategy string
	Timeout  time.Duration
	// ResetConnections asks for the connection policy Reset.
	ResetConnections bool
	// KeepName is nil unless the user has said.
	KeepName *bool
}

func (r Request) spec() (v1alpha1.PodMigrationSpec, error) {
	spec := v1alpha1.PodMigrationSpec{TargetNode: strings.TrimPrefix(r.TargetNode, "node/"), TimeoutSeconds: int32(math.Ceil(r.Timeout.Seconds()))}
	if spec.KeepName = r.KeepName; r.ResetConnections {
		spec.Connections = v1alpha1.ConnectionsReset
	}
	if r.Timeout <= 0 || r.Timeout > maxTimeout {
		return spec, fmt.Errorf("--timeout must be above 0 and at most %v, not %v", maxTimeout, r.Timeout)
	}
	if spec.TargetNode != "" && validation.IsDNS1123Subdomain(spec.TargetNode) != nil {
		return spec, fmt.Errorf("%q is not a valid node name", r.TargetNode)
	}
	for _, strategy := range []v1alpha1.Strategy{v1alpha1.StrategyAuto, v1alpha1.StrategyLive, v1alpha1.StrategyHandoff} {
		if strings.EqualFold(r.Strategy, string(strategy)) {
			spec.Strategy = strategy
			return spec, nil
		}
	}
	return spec, fmt.Errorf("--strategy must be Auto, Live or Handoff, not %q", r.Strategy)
}

// podName accepts NAME, and pod/NAME as kubectl get -o name prints it.
func podName(argument string) (string, error) {
	name := strings.TrimPrefix(argument, "pod/")
	if validation.IsDNS1123Subdomain(name) != nil {
		return "", fmt.Errorf("%q is not a valid pod name", argument)
	}
	return name, nil
}

// create outlasts an interrupt, so that the caller knows of whatever was made.
func create(ctx context.Context, api client.Client, namespace string, spec v1alpha1.PodMigrationSpec) (*v1alpha1.PodMigration, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	prefix := "move"
	if spec.DryRun {
		prefix = "check"
	} else if spec.FromSnapshot != "" {
		prefix = "resume"
	} else if spec.Store != "" {
		prefix = strings.ToLower(string(spec.Store))
	}
	migration := &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, GenerateName: prefix + "-" + nameStem(spec.PodName)}, Spec: spec}
	return migration, orNotInstalled(api.Create(ctx, migration))
}

// nameStem leaves room for a prefix, and for the suffix that the API server generates.
func nameStem(name string) string { return strings.TrimRight(name[:min(len(name), 45)], ".-") + "-" }

func orNotInstalled(err error) error {
	if meta.IsNoMatchError(err) {
		return errNotInstalled
	}
	return err
}

func remove(ctx context.Context, api client.Client, object client.Object) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	if err := api.Delete(ctx, object); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("delete %s again: %w", object.GetName(), err)
	}
	return nil
}

var (
	errNotInstalled = errors.New("this cluster lacks Drover's resources; install Drover first")
	errNoController = errors.New("drover-controller did not take up the request; see kubectl get pods -n drover-system")
	errDeleted      = errors.New("the PodMigration was deleted")
)
