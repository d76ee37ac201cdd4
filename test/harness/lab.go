// Package harness is what the lanes of tests on the lab have in common: see docs/dev/testing.md.
//
// A test that changes a node or the cluster is not parallel, and puts back what it changed.
package harness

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
	SubjectImage = "lab.local/subject:1"
	HandoffImage = "drover.dev/example-handoff:latest"
)

var (
	Lab    *cluster.Lab
	API    client.WithWatch
	Scheme = runtime.NewScheme()

	Node1, Node2, Node3 *cluster.Machine
)

// Main is each lane's TestMain.
func Main(m *testing.M) {
	flag.DurationVar(&Patience, "patience", Patience, "how long a test waits for any one thing")
	if err := setUp(context.Background()); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

func setUp(ctx context.Context) (err error) {
	ctrllog.SetLogger(logr.Discard())
	if Lab, err = cluster.Open(); err != nil {
		return err
	}
	Node1, Node2, Node3 = Lab.Nodes[0], Lab.Nodes[1], Lab.Nodes[2]
	if Emulated() {
		// Each step takes longer, and each look at a node takes time from it.
		Patience, PollInterval = 4*Patience, time.Second
	}
	config, err := Lab.RESTConfig()
	if err != nil {
		return err
	}
	if err := errors.Join(clientscheme.AddToScheme(Scheme), v1alpha1.AddToScheme(Scheme)); err != nil {
		return err
	}
	if API, err = client.NewWithWatch(config, client.Options{Scheme: Scheme}); err != nil {
		return err
	}
	return errors.Join(LoadProgram(ctx, SubjectImage, "../guests/subject"), LoadProgram(ctx, HandoffImage, "../../examples/handoff"))
}

func Emulated() bool { return Lab.VM != nil && !Lab.VM.KVM }

// LoadProgram makes an image of a Go program and busybox.
func LoadProgram(ctx context.Context, name, pkg string) error {
	return LoadWithProgram(ctx, image.Spec{Name: name, Busybox: Lab.Busybox()}, pkg)
}

// LoadWithProgram adds a Go program to an image, as its entry point.
func LoadWithProgram(ctx context.Context, spec image.Spec, pkg string) error {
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
	return Lab.LoadImage(ctx, spec)
}
