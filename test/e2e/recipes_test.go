package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	. "drover.dev/drover/test/harness"
	"drover.dev/drover/test/manual"
)

func TestTheFirstMigrationRunsAsWritten(t *testing.T) {
	t.Parallel()
	said := NewSpace(t).Type(manual.Script(t, "first-migration.md", ""))
	assert.Contains(t, said, "redis moved live to pod redis")
	assert.Contains(t, said, "\nhello\n")
}

func TestTheRecipeForAGameServer(t *testing.T) {
	Long(t)
	s, steps := NewSpace(t), manual.Blocks(t, "recipes.md", "A game server")
	s.Create(DeploymentOf(Preferring(Node1, SubjectPod("server")), 1))
	_, requireAll := gatherPlayers(s)
	s.Type(steps[0])
	pod := s.PodOf("server")
	standby := s.AwaitStandby(pod)

	s.Type(steps[1])
	_, moved := moveByStandby(s, pod, migrationOf(s, pod), standby)
	requireAll(moved)
}

func TestTheRecipeForBatchJobsOnSpotNodes(t *testing.T) {
	Long(t)
	s, steps := newDrainSpace(t), manual.Blocks(t, "recipes.md", "Batch jobs on spot nodes")
	s.Type(steps[0])
	template := Preferring(Node1, SubjectPod("batch"))
	template.Spec.RestartPolicy = corev1.RestartPolicyNever
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "batch"}, Spec: batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: TemplateOf(template)}}
	s.Create(job)
	pod := s.PodOf("batch")
	before, standby := s.State(pod), s.AwaitStandby(pod)

	s.Type(steps[1], "NODE="+pod.Spec.NodeName)
	_, moved := moveByStandby(s, pod, migrationOf(s, pod), standby)
	s.RequireSame(AddressOf(moved, SubjectPort), before)
	_, _ = s.Try("exec", moved.Name, "--", "kill", "1") // The exec may die with the container.
	job = Await(s, job, "over", func(job *batchv1.Job) bool { return job.Status.CompletionTime != nil || job.Status.Failed > 0 })
	assert.Equal(t, []int32{1, 0}, []int32{job.Status.Succeeded, job.Status.Failed})
}
