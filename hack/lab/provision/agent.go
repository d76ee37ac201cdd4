package provision

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kruntime "k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"drover.dev/drover/hack/dist/pack"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/guest"
)

// unpackedStamp has the checksum of the artifact that a node last unpacked.
const unpackedStamp = "/root/drover.stamp"

var migrationNodes = schema.GroupVersionResource{Group: "drover.dev", Version: "v1alpha1", Resource: "migrationnodes"}

// setUpNode does what an operator does, with the Debian package on a virtual machine and the tarball elsewhere.
func setUpNode(ctx context.Context, node *cluster.Machine, artifacts string) error {
	artifact, unpack, agent := pack.Tarball(runtime.GOARCH), "rm -rf /root/drover; tar -xz -C /root", "/root/drover/bin/drover-agent"
	if node.Chassis != nil {
		artifact, unpack, agent = pack.Debian(runtime.GOARCH), "cat >/tmp/drover.deb; dpkg -i /tmp/drover.deb; rm /tmp/drover.deb", "drover-agent"
		if err := node.LogToFile(ctx, cluster.Agent); err != nil {
			return err
		}
	}
	file, err := os.Open(filepath.Join(artifacts, artifact))
	if err != nil {
		return err
	}
	defer file.Close()
	sum, err := guest.Checksum(file.Name())
	if err != nil {
		return err
	}
	if unpacked, _ := node.Run(ctx, "cat", unpackedStamp); unpacked != fmt.Sprint(sum) {
		command := node.Command(ctx, "sh", "-ec", `rm -f "$2"; `+unpack+`; printf %s "$1" >"$2"`, "sh", fmt.Sprint(sum), unpackedStamp)
		command.Stdin = file
		if _, err := cluster.Output(command); err != nil {
			return fmt.Errorf("unpack %s on %s: %w", artifact, node.Name, err)
		}
	}
	said, err := node.Run(ctx, agent, "install")
	if err != nil {
		return fmt.Errorf("%w%s", err, logTail(node.LogPath(cluster.Agent)))
	}
	log.Printf("%s: %s", node.Name, strings.Join(strings.Fields(said), " "))
	return nil
}

func agentReady(ctx context.Context, api *apiClient, name string) error {
	object, err := api.untyped.Resource(migrationNodes).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	var published struct {
		Status struct {
			Conditions []metav1.Condition `json:"conditions"`
		} `json:"status"`
	}
	if err := kruntime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &published); err != nil {
		return err
	}
	ready := meta.FindStatusCondition(published.Status.Conditions, "Ready")
	if ready == nil {
		return errors.New("its MigrationNode has no Ready condition")
	}
	if ready.Status != metav1.ConditionTrue {
		return fmt.Errorf("%s: %s", ready.Reason, ready.Message)
	}
	return nil
}
