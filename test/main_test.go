// Package test holds the end-to-end tests. They need the lab: see `make test`.
//
// A test that changes a node or the cluster is not parallel, and puts back what it changed.
package test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
)

const (
	subjectImage = "lab.local/subject:1"
	handoffImage = "drover.dev/example-handoff:latest"
)

var (
	lab    *cluster.Lab
	api    client.WithWatch
	scheme = runtime.NewScheme()

	node1, node2, node3 *cluster.Machine
)

func TestMain(m *testing.M) {
	flag.DurationVar(&patience, "patience", patience, "how long a test waits for any one thing")
	if err := setUp(context.Background()); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

func setUp(ctx context.Context) (err error) {
	ctrllog.SetLogger(logr.Discard())
	if lab, err = cluster.Open(); err != nil {
		return err
	}
	node1, node2, node3 = lab.Nodes[0], lab.Nodes[1], lab.Nodes[2]
	if emulated() {
		// Each step takes longer, and each look at a node takes time from it.
		patience, pollInterval = 4*patience, time.Second
	}
	config, err := lab.RESTConfig()
	if err != nil {
		return err
	}
	if err := errors.Join(clientscheme.AddToScheme(scheme), v1alpha1.AddToScheme(scheme)); err != nil {
		return err
	}
	if api, err = client.NewWithWatch(config, client.Options{Scheme: scheme}); err != nil {
		return err
	}
	return errors.Join(loadProgram(ctx, subjectImage, "./subject"), loadProgram(ctx, handoffImage, "../examples/handoff"))
}

func emulated() bool { return lab.VM != nil && !lab.VM.KVM }

// loadProgram makes an image of a Go program and busybox.
func loadProgram(ctx context.Context, name, pkg string) error {
	return loadWithProgram(ctx, image.Spec{Name: name, Busybox: lab.Busybox()}, pkg)
}

// loadWithProgram adds a Go program to an image, as its entry point.
func loadWithProgram(ctx context.Context, spec image.Spec, pkg string) error {
	dir, err := os.MkdirTemp("", "drover-test")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	inside := "/" + filepath.Base(pkg)
	build := exec.CommandContext(ctx, "go", "build", "-ldflags=-s -w -buildid=", "-o", dir+inside, pkg)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build %s: %w: %s", pkg, err, output)
	}
	spec.Entrypoint, spec.Programs = []string{inside}, map[string]string{inside: dir + inside}
	return lab.LoadImage(ctx, spec)
}
