// Package cli is what the commands of kubectl drover do.
package cli

import (
	"context"
	"errors"
	"fmt"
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

// podName accepts NAME, and pod/NAME as kubectl get -o name prints it.
func podName(argument string) (string, error) {
	name, isPod := podArgument(argument)
	if !isPod || validation.IsDNS1123Subdomain(name) != nil {
		return "", BadInputf("%q is not a valid pod name", argument)
	}
	return name, nil
}

// submit creates nothing after an interrupt, but outlasts one, so that the caller knows of whatever was made.
func submit(ctx context.Context, api client.Client, object client.Object) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTimeout)
	defer cancel()
	return orNotInstalled(api.Create(ctx, object))
}

func create(ctx context.Context, api client.Client, namespace string, spec v1alpha1.PodMigrationSpec) (*v1alpha1.PodMigration, error) {
	prefix := "move"
	if spec.DryRun {
		prefix = "check"
	} else if spec.FromSnapshot != "" {
		prefix = "resume"
	} else if spec.Store != "" {
		prefix = strings.ToLower(string(spec.Store))
	}
	migration := &v1alpha1.PodMigration{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, GenerateName: prefix + "-" + nameStem(spec.PodName)}, Spec: spec}
	return migration, submit(ctx, api, migration)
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
